"""The smoother follows a clear change at once and a doubtful one late, by time, not by frames."""

import numpy as np
import pytest

from logitbank.pipeline.api import Smoother
from logitbank.pipeline.portable.answer import Answer


def of_b(probability, abstained=""):
    return Answer({"a": 1 - probability, "b": probability}, abstained)


def test_with_even_odds_it_is_a_weighted_geometric_mean_of_the_past():
    chance = np.random.default_rng(0)
    rows, times = chance.dirichlet([0.5] * 4, 200), np.cumsum(chance.uniform(0, 0.5, 200))
    weights = np.tril(4.0 ** np.minimum(times - times[:, None], 0))
    expected = ["abcd"[n] for n in (weights @ np.log(rows)).argmax(1)]
    answers = [Answer(dict(zip("abcd", row, strict=True))) for row in rows]
    assert list(map(Smoother(odds=1).update, answers, times)) == expected
    assert len(set(expected)) == 4 and expected != [answer.answer for answer in answers]


@pytest.mark.parametrize("rate", [1, 5, 25])
@pytest.mark.parametrize(("probability", "delay"), [(1, 0), (2 / 3, 5), (0.51, 10)])
def test_the_delay_goes_by_the_evidence_at_any_frame_rate(rate, probability, delay):
    times = np.arange(60 * rate) / rate
    blips = [0.7 if 10 <= time < 12 else 0.4 for time in times]
    answers = [of_b(probability if t >= 40 else p) for t, p in zip(times, blips, strict=True)]
    said = list(map(Smoother(patience=10, odds=4).update, answers, times))
    change = said.index("b")
    assert times[change] == pytest.approx(40 + delay, abs=1.5) and set(said[change:]) == {"b"}


def test_an_abstention_stays_one_and_tells_nothing():
    smoother, answers = Smoother(), [of_b(0.3), of_b(1, "unlike"), of_b(1, "unlike"), of_b(0.6)]
    assert list(map(smoother.update, answers, range(4))) == ["a", None, None, "a"]
    assert smoother.update(of_b(0.51), 3600) == "b"
    with pytest.raises(ValueError, match="went back"):
        smoother.update(of_b(0), 0)
