"""Losses, weights and metrics against values worked out by hand."""

import math
import random

import pytest
import sklearn.metrics
import torch

from logitbank.pipeline.metrics import accuracy, macro_f1
from logitbank.pipeline.settings import DistillSettings
from logitbank.pipeline.training.losses import distillation_loss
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


def test_distillation_loss():
    # At temperature 2 the teacher gives (3/4, 1/4), and the student (1/5, 4/5).
    teacher, student = torch.tensor([[math.log(9), 0]]), torch.tensor([[0, math.log(16)]])
    expected = 0.75 * math.log(5) + 0.25 * math.log(5 / 4)
    as_published = DistillSettings(scale_by_temperature=False)
    assert distillation_loss(student, teacher, as_published).item() == pytest.approx(expected)
    assert distillation_loss(student, teacher, DistillSettings()).item() == pytest.approx(
        4 * expected
    )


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
