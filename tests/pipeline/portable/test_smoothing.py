"""The smoother is a hidden Markov model's forward filter, and goes by seconds and not by frames."""

import numpy as np
import pytest

from logitbank.pipeline.api import Smoother
from logitbank.pipeline.portable.answer import Answer

A, B = Answer({"a": 0.8, "b": 0.2}), Answer({"a": 0.2, "b": 0.8})


def test_it_agrees_with_the_textbooks_matrices():
    chance, names = np.random.default_rng(0), "abcd"
    rows, times = chance.dirichlet([0.5] * 4, 200), np.cumsum(chance.uniform(1, 5, 200))
    belief, expected = np.full(4, 0.25), []
    for row, gap in zip(rows, np.diff(times, prepend=0), strict=True):
        stays = np.exp(-gap / 30)
        belief = belief @ (stays * np.eye(4) + (1 - stays) / 4) * row
        belief /= belief.sum()
        expected.append(names[belief.argmax()])
    answers = [Answer(dict(zip(names, row, strict=True))) for row in rows]
    assert list(map(Smoother(30).update, answers, times)) == expected
    assert len(set(expected)) == 4 and expected != [answer.answer for answer in answers]


@pytest.mark.parametrize("rate", [1, 5, 25])
def test_a_blip_is_ignored_and_a_change_is_followed_as_soon_at_any_frame_rate(rate):
    times = np.arange(60 * rate) / rate
    answers = [B if 10 <= time < 12 or time >= 40 else A for time in times]
    said = list(map(Smoother().update, answers, times))
    change = said.index("b")
    assert 44 <= times[change] <= 45 and set(said[change:]) == {"b"}


def test_an_abstention_stays_one_and_tells_nothing():
    smoother, refused = Smoother(), Answer({"a": 0.0, "b": 1.0}, "unlike")
    said = [smoother.update(answer, n) for n, answer in enumerate([A, A, *[refused] * 9, B])]
    assert said == ["a", "a", *[None] * 9, "a"]
    assert smoother.update(A, 12) == "a" and smoother.update(B, 3600) == "b"
    with pytest.raises(ValueError, match="went back"):
        smoother.update(A, 0)
