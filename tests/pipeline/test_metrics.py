"""Accuracy and macro-F1, by hand and against scikit-learn."""

import random

import pytest
import sklearn.metrics

from logitbank.pipeline.metrics import accuracy, macro_f1


def test_metrics_by_hand():
    # F1: a is 2/3, b is 1/2, the unseen c is 0, and so is d, which is only predicted.
    truth, predicted = "aabbc", "abbdd"
    assert accuracy(truth, predicted) == 2 / 5
    assert macro_f1(truth, predicted) == pytest.approx((2 / 3 + 1 / 2) / 4)


@pytest.mark.parametrize("seed", range(3))
def test_metrics_agree_with_scikit_learn(seed):
    chance = random.Random(seed)
    truth, predicted = chance.choices("abcde", k=40), chance.choices("cdefg", k=40)
    assert accuracy(truth, predicted) == sklearn.metrics.accuracy_score(truth, predicted)
    expected = sklearn.metrics.f1_score(truth, predicted, average="macro")
    assert macro_f1(truth, predicted) == pytest.approx(expected)
