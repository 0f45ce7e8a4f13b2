"""A student's run: equation 2 from the stores, its key, and its interruption."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import contents, flip_bit
from projects import step_of
from safetensors.torch import load_file
from streams import made_up_task, run_on

from logitbank.cache.bank import Bank
from logitbank.cache.features import Features
from logitbank.pipeline.methods import METHODS, Method
from logitbank.pipeline.settings import FREE_TEXT, DistillSettings, TrainSettings
from logitbank.pipeline.students.checkpoint import METHOD_STATE, WEIGHTS, Checkpoint
from logitbank.pipeline.students.factory import load_student, new_student
from logitbank.pipeline.students.words import hashed_words
from logitbank.pipeline.teachers.row_scorers import PlainScorer
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.training import loop
from logitbank.pipeline.training.dataset import StepDataset
from logitbank.pipeline.training.targets import Targets
from logitbank.stages.continual.runs import builder_of, weighted_run


@pytest.fixture
def step(project):
    return step_of(3)


@pytest.fixture
def run(step):
    return weighted_run(step, builder_of(step), METHODS["lmt++"], 0)


def test_equation_2_by_hand(run):
    student = new_student(run.student, run.encoder["shape"], ["x", "y", "z"])
    past = Targets(["y", "x"], np.float32([[0, math.log(9)]]))
    vlm = Targets(["x", "y", "z"], np.float32([[1, 1, 1]]))
    rows = [replace(run.rows[0], answer="z")]
    dataset = StepDataset(
        replace(
            run,
            rows=rows,
            alpha=0.8,
            teachers=[(np.float32([0.15]), past), (np.float32([0.05]), vlm)],
        ),
        student,
    )
    logits = torch.tensor([[1.0, 4.0, 9.0]], device=dataset.device).log()
    # At temperature 2 the student gives (1, 2, 3) / 6, and (1, 2) / 3 over the past's answers.
    hard = math.log(14 / 9)
    from_past = 0.75 * math.log(3) + 0.25 * math.log(3 / 2)
    from_vlm = (math.log(6) + math.log(3) + math.log(2)) / 3
    expected = 0.8 * hard + 4 * (0.15 * from_past + 0.05 * from_vlm)
    assert Method(dataset, {}).loss_of_logits(
        logits, dataset.batch(torch.tensor([0]))
    ).item() == pytest.approx(expected)


def test_the_stores_give_the_loss_of_live_teachers(step, run):
    student = load_student(Checkpoint(step.model("lmt++", 0))).cpu()
    dataset, rows = StepDataset(run, student), run.rows[3:9]
    patches = torch.tensor(Features(run.features[0]).read([row.image_key for row in rows]))
    questions = [row.question for row in rows]
    logits, weights = student(patches, questions), step.weights("lmt++", 0)

    def soft(teacher, known):
        ours = logits[:, [student.answers.index(answer) for answer in known]]
        return -4 * ((teacher / 2).softmax(1) * (ours / 2).log_softmax(1)).sum(1).mean()

    truth = torch.tensor([student.answers.index(row.answer) for row in rows])
    live = 0.8 * torch.nn.functional.cross_entropy(logits, truth)
    for earlier in step.so_far[:-1]:
        past = load_student(Checkpoint(earlier.model("lmt++", 0))).cpu()
        live += weights["beta"] / 2 * soft(past(patches, questions), past.answers)
    vlm = PlainScorer(VlmSpec.find(step.project.params.teacher.model).load().vlm)
    live += weights["chi"] * soft(
        1 / torch.tensor(vlm.score(rows, student.answers)), student.answers
    )
    assert Method(dataset, {}).loss_of_logits(
        logits, dataset.batch(torch.arange(3, 9))
    ).item() == pytest.approx(live.item())


@pytest.mark.parametrize("which", [0, 1, 2], ids=["step 1", "step 2", "vlm"])
def test_each_teachers_term_alone_draws_the_student_towards_it(run, bank, which):
    targets, whole = run.teachers[which][1], np.ones(len(run.rows), np.float32)
    settings = TrainSettings(rate=1e-3, curves=False, epochs=20)
    # A parent whose logits are no teacher's already.
    earlier = weighted_run(step_of(2), builder_of(step_of(2)), METHODS["ft"], 0)
    run = replace(
        run,
        parent=replace(
            earlier, training=TrainSettings(rate=1e-3, curves=False, epochs=20)
        ).finished(bank),
    )
    alone = replace(run, alpha=0.0, teachers=[(whole, targets)], training=settings).finished(bank)
    untaught = replace(run, alpha=0.0, teachers=[], training=settings).finished(bank)

    def loss(checkpoint):
        student = load_student(checkpoint)
        dataset = StepDataset(replace(run, alpha=0.0, teachers=[(whole, targets)]), student)
        batch = dataset.batch(torch.arange(len(run.rows)))
        return (
            Method(dataset, {})
            .loss_of_logits(student(batch.patches, batch.questions), batch)
            .item()
        )

    assert loss(alone) < loss(untaught) - 1e-3


def test_old_and_new_head_rows_both_train(run, bank):
    frozen = replace(run, alpha=0.0, teachers=[]).finished(bank)
    heads = [load_file(c.file(WEIGHTS))["head.weight"] for c in (frozen, run.finished(bank))]
    old = load_file(run.parent.file(WEIGHTS))["head.weight"]
    assert len(heads[0]) > len(old) and torch.equal(heads[0][: len(old)], old)
    assert (heads[0] != heads[1]).any(dim=1).all()


def test_a_seed_repeats_and_another_differs(step, run, bank):
    assert run.finished(bank).about == Checkpoint(step.model("lmt++", 0)).about
    assert replace(run, seed=1).finished(bank).recipe != run.finished(bank).recipe


def test_a_setting_that_a_run_does_not_use_is_not_in_its_key(step):
    plain = weighted_run(step, builder_of(step), METHODS["ft"], 0)
    assert replace(plain, distill=DistillSettings(temperature=4)).key == plain.key


class Counting(Method):
    """Uses every hook: state that changes within a step, and a head set without gradients."""

    name = "counting"

    def loss(self, student, batch):
        self.state["batches"] = self.state.get("batches", torch.tensor(0)) + 1
        return super().loss(student, batch)

    def finish(self, student):
        student.head.bias.data.fill_(7)


def test_a_method_can_fit_a_head_and_hand_on_its_state(run, bank):
    first = replace(run, method=Counting).finished(bank)
    second = replace(run, method=Counting, parent=first).finished(bank)
    batches = run.training.epochs * math.ceil(len(run.rows) / run.training.batch_size)
    assert load_file(second.file(METHOD_STATE))["batches"] == 2 * batches
    assert (load_student(second).head.bias == 7).all()


@pytest.mark.parametrize(("stop", "damaged"), [(3, False), (4, False), (4, True)])
def test_an_interrupted_run_resumes_to_the_same_bytes(run, bank, monkeypatch, stop, damaged):
    run = replace(
        run,
        method=Counting,
        training=TrainSettings(rate=1e-3, curves=False, epochs=5, batch_size=8),
    )
    unbroken = contents(run.finished(Bank("other")).folder)
    save, saved = loop.Snapshot.save, []

    def interrupting(*arguments):
        save(*arguments)
        saved.append(1)
        if len(saved) == stop:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop.Snapshot, "save", interrupting)
    monkeypatch.setattr(loop, "SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr(loop, "SAVED_BYTES_A_SECOND", math.inf)
    with pytest.raises(KeyboardInterrupt):
        run.finished(bank)
    if damaged:
        flip_bit(bank.unfinished(run.key) / loop.TENSORS)
    assert contents(run.finished(bank).folder) == unbroken
    steps = 5 * math.ceil(len(run.rows) / 8)
    assert (
        len(saved) == (stop + steps if damaged else steps) and not bank.unfinished(run.key).exists()
    )


def test_a_damaged_student_in_the_bank_is_trained_again(run, bank):
    kept = run.finished(bank).folder
    shutil.copytree(kept, "whole")
    flip_bit(kept / WEIGHTS)
    assert contents(run.finished(bank).folder) == contents(Path("whole"))


def test_a_task_on_the_device_gives_the_batches_of_one_in_its_files(run, monkeypatch):
    student, positions = load_student(run.parent), torch.tensor([7, 0, 3])
    student.grow(sorted({row.answer for row in run.rows}))
    kept = StepDataset(run, student).batch(positions)
    monkeypatch.setattr("logitbank.pipeline.training.dataset.fits", lambda *_: False)
    assert torch.equal(kept.patches, StepDataset(run, student).batch(positions).patches)
    texts, device = [run.rows[n].question for n in positions], kept.patches.device
    assert list(kept.questions) == texts
    assert torch.equal(hashed_words(kept.questions, device), hashed_words(texts, device))


def test_a_standardised_student_keeps_the_first_tasks_statistics(bank):
    student, task = FREE_TEXT.model_copy(update={"width": 16}), made_up_task(0)
    first = run_on(task, bank, student=student, epochs=1).finished(bank)
    second = run_on(made_up_task(1), bank, parent=first, student=student, epochs=1).finished(bank)
    patches, loaded = Features(task[1]).read([r.image_key for r in task[0]]), load_student(second)
    assert loaded.centre.tolist() == pytest.approx(patches.mean((0, 1)), abs=1e-6)
    assert loaded.spread.tolist() == pytest.approx(patches.std((0, 1)), abs=1e-6)
