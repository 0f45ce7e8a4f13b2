"""The Fisher information, and the EWC penalty."""

from dataclasses import replace

import pytest
import torch
from projects import run_of

from logitbank.pipeline.settings import StudentSettings
from logitbank.pipeline.students.factory import KINDS, new_student
from logitbank.pipeline.training.dataset import StepDataset
from logitbank.pipeline.training.fisher import fisher, penalty


@pytest.mark.parametrize("kind", KINDS)
def test_fisher_values_match_a_loop_over_rows_at_every_batch_size(project, kind):
    found = run_of("ft", step=1)
    rows = [*found.rows[:6], replace(found.rows[6], question="Is it is it is it?")]
    answers = sorted({row.answer for row in rows})
    student = new_student(StudentSettings(kind=kind, width=16), found.encoder["shape"], answers)
    dataset = StepDataset(replace(found, rows=rows), student)
    expected = {name: torch.zeros_like(weight) for name, weight in student.named_parameters()}
    for batch in map(dataset.batch, torch.arange(7).split(1)):
        student.eval().zero_grad()
        student(batch.patches, batch.questions).log_softmax(1)[0, batch.labels[0]].backward()
        for name, weight in student.named_parameters():
            expected[name] += weight.grad.square() / 7
    for size in range(1, 8):
        values = fisher(student.train(), map(dataset.batch, torch.arange(7).split(size)))
        torch.testing.assert_close(values, expected, rtol=1e-3, atol=1e-8)
        assert student.training


def test_the_ewc_penalty_by_hand_leaves_new_head_rows_free():
    student = new_student(StudentSettings(kind="light"), (4, 8), ["a", "b"]).cpu()
    student.grow(["c"])
    student.head.bias.data = torch.tensor([1.0, 5.0, 100.0])
    state = {
        "anchor.head.bias": torch.tensor([0.0, 2.0]),
        "fisher.head.bias": torch.tensor([7, 0.5]),
    }
    assert penalty(student, state) == 7 * 1 + 0.5 * 9
