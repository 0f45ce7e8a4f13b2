"""Experience replay and DER++, and their buffer."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import files_in
from projects import model, run, run_of, run_stages, set_params, state_of
from streams import leave_unfinished, made_up_task, run_on
from torch.nn.functional import cross_entropy, mse_loss

from logitbank.cache.bank import Bank
from logitbank.pipeline.methods import METHODS
from logitbank.pipeline.students.factory import load_student
from logitbank.pipeline.training.dataset import StepDataset
from logitbank.pipeline.training.method import unpack

EXEMPLAR_FREE = [name for name, method in METHODS.items() if method.exemplar_free]


def test_the_reservoir_holds_each_row_equally_often(every_method):
    runs = [run_of("er", step, buffer=10) for step in (1, 2)]
    student = load_student(model("er"))
    datasets, old = (
        [StepDataset(found, student) for found in runs],
        {r.image_key for r in runs[0].rows},
    )
    from_first = []
    for seed in range(150):
        torch.manual_seed(seed)
        state = {}
        for dataset in datasets:
            METHODS["er"](dataset, state).finish(student)
        held = unpack(state["rows"])
        from_first.append(np.mean([image in old for image, _, _ in held]))
    assert np.mean(from_first) == pytest.approx(len(runs[0].rows) / state["seen"].item(), abs=0.04)
    for (image, _, _), patches in zip(held, state["patches"], strict=True):
        assert torch.equal(patches, datasets[image not in old].patches([image])[0])


@pytest.fixture
def growing(bank):
    """DER++ after a first task, and its run on a second, which has two more answers."""
    first = run_on(made_up_task(0), bank, "der++", epochs=2, batch_size=16)
    first = replace(first, options=first.options.model_copy(update={"buffer": 30})).finished(bank)
    rows, file = made_up_task(1)
    task = [replace(row, answer=f"{row.answer} too") for row in rows], file
    second = run_on(task, bank, "der++", first, epochs=2, batch_size=16)
    return first, replace(second, options=second.options.model_copy(update={"buffer": 30}))


def test_der_keeps_the_logits_that_each_row_had_when_its_task_was_learnt(growing, bank):
    students = [growing[0], growing[1].finished(bank)]
    state, tasks = state_of(students[1]), []
    for (_, question, _), patches, stored in zip(
        unpack(state["rows"]), state["patches"], state["logits"], strict=True
    ):
        tasks.append(task := int("tool 1" in question))
        logits = load_student(students[task]).eval()(patches[None], [question])[0]
        assert torch.allclose(stored[: len(logits)], logits, atol=1e-5)
        assert stored.isnan().tolist() == [False, False, not task, not task]
    assert set(tasks) == {0, 1} and len(tasks) == 30


def test_the_loss_of_der_is_the_papers_over_the_answers_that_each_row_knew(growing, bank):
    second = replace(growing[1], options=growing[1].options.model_copy(update={"logit_weight": 3}))
    state, student = state_of(growing[1].finished(bank)), load_student(growing[0]).eval()
    student.grow(["no too", "yes too", "a third task's"])
    dataset = StepDataset(second, student)
    batch = dataset.batch(torch.arange(40))  # more than the buffer, so that all of it is drawn
    _, questions, answers = zip(*unpack(state["rows"]), strict=True)
    old = student(state["patches"], list(questions))
    errors = [
        mse_loss(now[:known], stored[:known])
        for now, stored in zip(old, state["logits"], strict=True)
        for known in [int(stored.isfinite().sum())]
    ]
    wanted = cross_entropy(student(batch.patches, batch.questions), batch.labels)
    wanted += 3 * torch.stack(errors).mean()
    wanted += second.options.answer_weight * cross_entropy(old, student.columns(answers))
    loss = METHODS["der++"](dataset, state).loss(student, batch)
    assert loss.item() == pytest.approx(wanted.item(), rel=1e-5)
    loss.backward()
    assert student.head.weight.grad.isfinite().all()


def test_der_goes_on_after_an_interruption_to_the_same_bytes(growing, bank):
    leave_unfinished(growing[1], bank, steps=4)
    assert growing[1].finished(bank).files == growing[1].finished(Bank("other")).files


def test_der_and_replay_hold_the_same_rows(every_method):
    assert model("der++").trained_images == model("er").trained_images != []
    assert state_of(model("der++"))["rows"].equal(state_of(model("er"))["rows"])


def test_retiring_refuses_replay_alone_and_then_removes_its_buffers(
    every_method, capsys, monkeypatch
):
    monkeypatch.setattr("logitbank.stages.project.dvc.out_of_date", lambda _: [])
    trace = state_of(model("er", 1))["patches"][0].numpy().tobytes()
    set_params(methods=["er"])
    assert run("retire", "a", "--yes") == 1 and "er needs the rows" in capsys.readouterr().err
    set_params(methods=EXEMPLAR_FREE)
    run_stages()
    assert run("retire", "a", "--yes") == 0
    assert not [file for file in files_in(every_method.root) if trace in file.read_bytes()]
    set_params(methods=["joint"])
    assert run("survey") == 1 and 'Adding "joint"' in capsys.readouterr().err
