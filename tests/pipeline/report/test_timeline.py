"""The timeline shows how long each answer held, in a size that does not grow with the video."""

import numpy as np
import pytest
from PIL import ImageColor

from logitbank.pipeline.report.timeline import ABSTAINED, ANSWERED, BINS, LANES, Band, Timeline


def test_the_bins_widen_and_keep_every_second():
    band = Band()
    for second in range(3000):
        band.add(None if second == 2000 else "ab"[second >= 1000], second, second + 1)
    assert {name: spans.sum() for name, spans in band.spans.items()} == {
        "a": 1000,
        "b": 1999,
        None: 1,
    }
    (_, _, first), _, (label, _, abstained) = band.lanes()
    assert band.width == 4 and list(first) == [1] * 250 + [0] * (BINS - 250)
    assert label == "(no answer)" and abstained[500] == abstained.sum() == 0.25


def test_rare_answers_share_a_lane():
    band, start = Band(), 0
    for n in range(1, 41):
        band.add(str(n), start, start := start + n)
    labels = [label for label, _, _ in band.lanes()]
    assert labels == [*map(str, range(41 - LANES, 41)), "(28 other answers)", "(no answer)"]


def test_an_abstention_is_drawn_where_it_was():
    timeline = Timeline("$a$.mp4", in_seconds=True)
    for answer, time in [(r"$\bad{$", 0), (None, 300), (None, 350)]:
        timeline.add("Which 器具?", answer, time)
    pixels = np.array(timeline.finish())
    answered, abstained = (
        np.flatnonzero((pixels == ImageColor.getrgb(colour)).all(2).any(0))
        for colour in (ANSWERED, ABSTAINED)
    )
    assert len(answered) / len(abstained) == pytest.approx(3, rel=0.03)
    assert answered[-1] == pytest.approx(abstained[0], abs=2)
