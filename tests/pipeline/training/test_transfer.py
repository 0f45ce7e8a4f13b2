"""Transfer rows, and what a student gains from a teacher on them."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import made_up_rows
from streams import accuracy_on, made_up_task, run_on

from logitbank.cache.features import Features
from logitbank.pipeline.data.rows import by_frame, in_fixed_order
from logitbank.pipeline.methods import METHODS
from logitbank.pipeline.settings import POOLING, DistillSettings, TransferSettings
from logitbank.pipeline.students.asked import Asked
from logitbank.pipeline.students.factory import load_student, logits_of, new_student
from logitbank.pipeline.training.dataset import StepDataset
from logitbank.pipeline.training.losses import FrameSampler, distillation_loss
from logitbank.pipeline.training.targets import Targets
from logitbank.pipeline.training.transfer import Transfer, transfer_rows

STUDENT = POOLING.model_copy(update={"width": 16, "dropout": 0})
USUAL, ONE_EACH = TransferSettings(), TransferSettings(questions_per_frame=1)


def frames(names, question=""):
    return [
        replace(row, question=question, answer="", split="unlabelled")
        for row in made_up_rows(names, 1)
    ]


def test_each_frame_gets_the_tasks_questions_that_it_has_no_answer_to():
    train = [*made_up_rows("ab", 1), *made_up_rows("c", 3)]
    tested = replace(made_up_rows("b", 2)[1], split="test")
    rows = transfer_rows([*train, tested, *frames("d"), *frames("e", "its own")], USUAL)
    asked = {frame[0].image[0]: {row.question for row in frame} for frame in by_frame(rows)}
    lacking = {"question 1", "question 2", "its own"}
    assert asked == {
        "a": lacking,
        "b": {"question 2", "its own"},
        "c": {"its own"},
        "d": lacking | {"question 0"},
        "e": {"its own"},
    }
    assert {row.answer for row in rows} == {""} and rows == in_fixed_order(rows)


def test_the_training_rows_can_be_taught_too_but_never_a_held_out_one():
    *train, tested = made_up_rows("a", 3)
    # Frame b is asked the test row's question, so that frame a draws it too.
    unlabelled = frames("b", tested.question)
    given = [*train, train[0], replace(tested, split="test"), *unlabelled]
    rows = transfer_rows(given, TransferSettings(training_rows=True))
    assert sorted(row.key for row in rows) == sorted(row.key for row in [*train, *unlabelled])
    assert {row.answer for row in rows} == {""}


def test_common_questions_are_drawn_more_often_and_a_new_frame_moves_no_pair():
    train = [*made_up_rows(range(9), 1), *made_up_rows([9], 2)]
    unlabelled = frames(range(10, 1010))
    rows = transfer_rows([*train, *unlabelled], ONE_EACH)
    drawn = Counter(row.question for row in rows if row.split == "unlabelled")
    assert drawn.total() == 1000 and drawn["question 1"] == pytest.approx(1000 / 11, abs=25)
    assert set(transfer_rows([*train[::-1], *unlabelled[:500]], ONE_EACH)) < set(rows)


def test_a_reworded_question_moves_few_pairs():
    train, unlabelled = made_up_rows("a", 200), frames(range(300))
    reworded = [replace(train[0], question="another"), *train[1:]]
    before, after = (set(transfer_rows([*own, *unlabelled], USUAL)) for own in (train, reworded))
    assert len(before) == 300 * 16 and len(after - before) < 0.02 * len(before)
    assert max(Counter(row.question for row in before).values()) < 2 * 300 * 16 / 200


def test_a_drawn_row_is_of_the_frame_that_is_sent_with_it():
    rows = [*made_up_rows("a", 1), *made_up_rows("b", 5), *made_up_rows("c", 2)]
    torch.manual_seed(0)
    image_keys, frame_of, positions = FrameSampler(rows).draw(200)
    assert [rows[n].image_key for n in positions] == [image_keys[n] for n in frame_of]
    assert set(positions.tolist()) == set(range(len(rows)))


def test_sharing_a_frames_work_changes_no_logit():
    student, patches = new_student(STUDENT, (6, 5), ["a", "b"]).cpu(), torch.randn(2, 6, 5)
    of, questions = torch.tensor([1, 0, 1]), ["Where?", "Which one is it?", "Why"]
    shared = student.logits_for(Asked(patches, questions, of))
    torch.testing.assert_close(shared, student(patches[of], questions))


def taught_run(bank, method, logits_of_rows=None):
    """Four labelled rows, and the task's other 196 as transfer rows."""
    rows, file = made_up_task(0, count=200)
    labelled = [[row for row in rows if row.answer == own][:2] for own in ("no", "yes")]
    labelled = [*labelled[0], *labelled[1]]
    rest = in_fixed_order(set(rows) - set(labelled))
    teachers = [(1.0, Targets(["no", "yes"], logits_of_rows(rest)))] if logits_of_rows else []
    return replace(
        run_on((labelled, file), bank, student=STUDENT, epochs=80, rate=0.02),
        method=METHODS[method],
        options=METHODS[method].Options(features=64, analytic_share=0, strength=0),
        transfer=Transfer([replace(row, answer="") for row in rest], file, 2.0, teachers),
    )


def knowing(rows):
    return np.float32([[4 * (row.answer == own) for own in ("no", "yes")] for row in rows])


def test_the_student_becomes_as_good_or_as_bad_as_its_teacher(bank):
    """With one head. A second one would take the sign of a wrong teacher upon itself."""

    def with_one_head(run):
        return replace(run, options=run.options.model_copy(update={"second_head": False}))

    unseen = made_up_task(0, count=200, seed=1)
    good, alone, bad = (
        accuracy_on(unseen, with_one_head(taught_run(bank, *given)).finished(bank))
        for given in (
            ("lmt-transfer", knowing),
            ("lmt-self",),
            ("lmt-transfer", lambda rows: -knowing(rows)),
        )
    )
    assert good > 0.9 and good > alone + 0.05 and bad < 0.3


def test_the_student_gives_an_answer_that_only_its_teacher_has(bank):
    """Every labelled row says `no`. Its expert and its analytic head must not hide the other."""
    run = taught_run(bank, "lmt-transfer", knowing)
    options = run.options.model_copy(update={"analytic_share": 0.2, "min_images": 2})
    run = replace(run, rows=[row for row in run.rows if row.answer == "no"], options=options)
    taught, untaught = run.finished(bank), replace(run, transfer=None).finished(bank)
    assert (taught.answers, untaught.answers) == (["no", "yes"], ["no"])
    assert accuracy_on(made_up_task(0, count=200, seed=1), taught) > 0.75


def test_lmt_self_is_lmt_transfer_with_the_untaught_student_as_teacher(bank):
    run = taught_run(bank, "lmt-self")
    alone = load_student(replace(run, transfer=None).finished(bank))
    features = Features(run.transfer.features)
    twin = taught_run(bank, "lmt-transfer", lambda rows: logits_of(alone, rows, features))
    found, wanted = (load_student(own.finished(bank)).head.weight for own in (run, twin))
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0)


def test_each_head_learns_from_its_own_rows_and_the_student_keeps_their_mean(bank):
    run = taught_run(bank, "lmt-transfer", knowing)
    student = new_student(STUDENT, (4, 4), ["no", "yes"]).cpu().eval()
    dataset = StepDataset(run, student)
    method, batch = run.method(dataset, {}), dataset.batch(torch.arange(4))
    method.start(student)
    first, second = student.head, student.transfer_head
    method.loss(student, batch).backward()
    labelled = method.loss_of_logits(student(batch.patches, batch.questions), batch)
    torch.testing.assert_close(first.weight.grad, torch.autograd.grad(labelled, first.weight)[0])
    assert student.head is first and second.weight.grad.abs().sum() > 0
    mean = first.bias.detach() + 1
    second.bias.data += 2
    method.finish(student)
    torch.testing.assert_close(student.head.bias, mean)
    assert not any("transfer_head" in name for name in student.state_dict())


def test_the_transfer_loss_is_each_teachers_distillation_times_its_share(bank):
    run = taught_run(bank, "lmt-transfer", knowing)
    rows, logits = run.transfer.rows, run.transfer.teachers[0][1].logits
    teachers = [(0.75, Targets(["no", "yes"], logits)), (0.25, Targets(["yes", "no"], logits / 2))]
    run = replace(run, transfer=replace(run.transfer, teachers=teachers))
    student = new_student(STUDENT, (4, 4), ["maybe", "no", "yes"]).cpu()
    dataset = StepDataset(run, student)
    torch.manual_seed(0)
    found = dataset.transfer_loss(student)
    torch.manual_seed(0)
    drawn = FrameSampler(rows).draw(run.training.batch_size)[2].tolist()
    patches = dataset.patches([rows[n].image_key for n in drawn])
    own = student(patches, [rows[n].question for n in drawn])
    wanted = sum(
        share
        * distillation_loss(
            own[:, student.columns(t.answers)], torch.tensor(t.logits[drawn]), DistillSettings()
        )
        for share, t in teachers
    )
    torch.testing.assert_close(found, wanted.mean())
