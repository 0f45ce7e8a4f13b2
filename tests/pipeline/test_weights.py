"""The teachers' weights, against values worked out by hand."""

import pytest

from logitbank.pipeline.weights import Evidence, adaptive_weights, imbalance_ratio


def weights(acc_past, acc_llm, imbalance):
    found = adaptive_weights(Evidence(acc_past, acc_llm, imbalance), 0.8, 0.9, 2000)
    assert found.alpha + found.beta + found.chi == pytest.approx(1)
    return found.beta, found.chi


def test_the_worked_example():
    imbalance = imbalance_ratio({"common": 2919, "middling": 500, "rare": 62})
    assert weights(0.3, 0.5, imbalance) == pytest.approx((0.08077, 0.11923), abs=5e-6)


def test_two_useless_teachers_share_equally_and_balance_favours_the_past():
    assert weights(0, 0, 1) == pytest.approx((0.09 + 0.02, 0.09))
    assert weights(1, 0, 2000) == pytest.approx((0.18 + 0.01, 0.01))
