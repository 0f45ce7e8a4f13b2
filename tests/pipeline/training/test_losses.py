"""The losses of equations 1 and 2, and the teachers' logits that go into them."""

import math

import pytest
import torch

from logitbank.pipeline.settings import DistillSettings
from logitbank.pipeline.training.losses import MultiTeacherLoss, distillation_loss


def test_distillation_loss():
    # At temperature 2 the teacher gives (3/4, 1/4), and the student (1/5, 4/5).
    teacher, student = torch.tensor([[math.log(9), 0]]), torch.tensor([[0, math.log(16)]])
    expected = 0.75 * math.log(5) + 0.25 * math.log(5 / 4)
    as_published = DistillSettings(scale_by_temperature=False)
    assert distillation_loss(student, teacher, as_published).item() == pytest.approx(expected)
    assert distillation_loss(student, teacher, DistillSettings()).item() == pytest.approx(
        4 * expected
    )


@pytest.mark.parametrize("scaled", [True, False])
def test_the_teachers_added_up_give_the_loss_and_gradient_of_each_in_turn(scaled):
    torch.manual_seed(0)
    settings = DistillSettings(temperature=3, scale_by_temperature=scaled)
    logits, labels = (5 * torch.randn(4, 9)).requires_grad_(), torch.randint(9, (6,))
    teachers = [(torch.rand(6), torch.randperm(9)[:n], 9 * torch.randn(6, n)) for n in (1, 4, 9)]
    rows = torch.tensor([5, 0, 2, 2])
    slow = 0.7 * torch.nn.functional.cross_entropy(logits, labels[rows]) + sum(
        (weights[rows] * distillation_loss(logits[:, known], cached[rows], settings)).mean()
        for weights, known, cached in teachers
    )
    fast = MultiTeacherLoss(labels, 9, 0.7, teachers, settings)(logits, rows)
    torch.testing.assert_close(fast, slow)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (fast, slow)))


def test_over_all_answers_one_that_the_teacher_does_not_know_counts_as_wrong():
    # At temperature 2 the teacher gives (3/4, 1/4), and the student (1/10, 4/10, 5/10).
    logits, row = 2 * torch.tensor([[1.0, 4, 5]]).log(), torch.tensor([0])
    teacher = torch.ones(1), torch.arange(2), torch.tensor([[math.log(9), 0]])
    for all_answers, total in ((False, 5), (True, 10)):
        loss = MultiTeacherLoss(row, 3, 0.0, [teacher], DistillSettings(all_answers=all_answers))
        expected = 0.75 * math.log(total) + 0.25 * math.log(total / 4)
        assert loss(logits, row).item() == pytest.approx(4 * expected)
