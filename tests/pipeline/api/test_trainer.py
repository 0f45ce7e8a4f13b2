"""Training from Python gives what a project gives."""

import json
import re
import shutil
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import tiny_encoders
import torch
from helpers import REPOSITORY, edit_rows, holding, make_task, true_scores
from projects import RECALLING, REHEARSING, SMALL_HEADS

from logitbank.cache.bank import Bank
from logitbank.pipeline.api import (
    LogitbankError,
    Model,
    Trainer,
    cache_llm,
    import_scores,
    read_task,
)
from logitbank.pipeline.methods import METHODS, REHEARSAL, TRANSFER, Method
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.stages.continual.scaffold import new_project

OPTIONS = {method.name: RECALLING for method in TRANSFER}
OPTIONS |= {method.name: REHEARSING for method in REHEARSAL}


@pytest.fixture
def trainer(model_folder):
    def make(method="lmt++", features=None, **changes):
        small = {
            "student": {"width": 16, "heads": 2},
            "features": {"encoder": str(model_folder("resnet")), "grid": 2, **(features or {})},
            "train": {"epochs": 2, "batch_size": 8},
            "options": OPTIONS.get(method),
        }
        return Trainer(method, **small | changes)

    return make


@pytest.fixture
def tasks():
    return [make_task(Path(name), n) for n, name in enumerate("ab")]


def table_for(tasks):
    rows = read_task(tasks[-1]).split("train")
    answers = sorted({answer for task in tasks for answer in read_task(task).answers()})
    return import_scores(rows, answers, true_scores(rows, answers), "table.zarr")


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_every_method_gives_the_student_and_the_scores_of_a_project(
    method, every_method_project, trainer, model_folder
):
    root, model = every_method_project, None
    # The project's teacher scores, so that the students alone are computed again.
    shutil.copytree(root / ".logitbank/cells", ".logitbank/cells")
    fitted = {"model": str(model_folder("resnet")), "fitted": SMALL_HEADS}
    teacher = fitted if method == "lmt-transfer" else model_folder("idefics3")
    for step, name in enumerate("abc", 1):
        model = trainer(method).train_step(
            root / "tasks" / name, f"step-{step}", after=model, teachers=teacher
        )
        theirs = Checkpoint(root / f"work/step-{step}/models/{method}/seed-0")
        assert Checkpoint(model.folder).files == theirs.files
    rows = read_task(root / "tasks/a").split("test")
    right = [max((p := model.ask(r.path, r.question)), key=p.get) == r.answer for r in rows]
    assert model.evaluate(rows)["accuracy"] == pytest.approx(sum(right) / len(rows))


def test_a_step_needs_no_old_task_and_keeps_none_of_its_own_rows(trainer, tasks, caplog):
    first, table = trainer().train_step(tasks[0], "kept/1"), table_for(tasks)
    rows = read_task(tasks[1]).rows
    shutil.rmtree(tasks[0])
    second = trainer().train_step(tasks[1], "kept/2", after=first, teachers=table)
    assert not holding(
        {key.encode() for row in rows for key in (row.key, row.image_key)}, Path("kept")
    )
    assert "a cannot be read, so no overlap with it can be found" in caplog.text
    assert not list(Path(".logitbank").glob(".step*"))
    expected = second.ask(rows[0].path, rows[0].question)
    shutil.move("kept", "moved")
    assert Model("moved/2").ask(rows[0].path, rows[0].question) == expected
    assert trainer().train_step(tasks[1], "moved/3", after="moved/2", teachers=table)


def test_each_student_holds_its_experts_in_no_more_room_and_can_be_moved_alone(trainer, tasks):
    first = trainer("lmt-recall").train_step(tasks[0], "kept/1")
    second = trainer("lmt-recall").train_step(tasks[1], "kept/2", after=first)
    assert Path("kept/2/experts/step-1.safetensors").samefile("kept/1/model.safetensors")
    row = read_task(tasks[0]).rows[0]
    expected = second.ask(row.path, row.question)
    shutil.copytree("kept/2", "far/away")
    shutil.rmtree("kept")
    assert Model("far/away").ask(row.path, row.question) == expected


def test_several_teachers_of_any_kind_all_teach_and_a_repeat_trains_nothing(trainer, tasks):
    def colour(images, questions, answers):
        return [
            [image.getpixel((9, 9))[0] % len(a) + 99 * (a == "liver") for a in answers]
            for image in images
        ]

    first, table = trainer().train_step(tasks[0], "1"), table_for(tasks)

    def weights(*teachers):
        second = trainer().train_step(tasks[1], "2", after=first, teachers=teachers)
        return Checkpoint(second.folder).files["model.safetensors"]

    both = weights(table, colour)
    assert len({both, weights(table), weights(colour)}) == 3
    runs = {path: path.stat().st_mtime_ns for path in Bank().root.glob("runs/*/*")}
    assert weights(table, colour) == both
    assert runs and all(path.stat().st_mtime_ns == time for path, time in runs.items())


def test_a_method_from_a_notebook_is_trained_again_only_when_it_changes(trainer, tasks):
    def run_of(factor):
        class Scaled(Method):
            name = "scaled"

            def loss(self, student, batch):
                return super().loss(student, batch) + factor * student.head.weight.square().sum()

        return Checkpoint(trainer(Scaled).train_step(tasks[0], "1").folder)

    first, same, other = map(run_of, (1.0, 1.0, 50.0))
    assert first.run == same.run != other.run and first.files != other.files


def test_a_control_is_trained_with_all_that_its_method_was_given(trainer, tasks):
    options = {"epoch_factor": 3, "features": 32, "analytic_share": 0.9}
    taught = trainer("lmt-transfer", options=options, seed=4)
    control = Checkpoint(taught.control("no-transfer").train_step(tasks[0], "1").folder)
    by_hand = trainer("no-transfer", options=options, seed=4).train_step(tasks[0], "2")
    assert control.run == Checkpoint(by_hand.folder).run and len(control.about["losses"]) == 6
    with pytest.raises(LogitbankError, match="unknown control 'lmt-recall'"):
        taught.control("lmt-recall")


def make_free_text(folder):
    many = [{"question": f"What is {n}?", "answer": f"{folder} {n}"} for n in range(150)]
    edit_rows(folder, lambda rows: rows + [rows[0] | row for row in many])


def test_free_text_gets_the_student_that_init_writes_and_a_chain_keeps_its_first(trainer, tasks):
    def chain(*steps):
        ft, model = trainer("ft", student=None, train={"epochs": 1}), None
        for task in steps:
            model = ft.train_step(task, f"{steps[0]}-{task}", after=model)
            yield Checkpoint(model.folder)

    make_free_text(tasks[0])
    written = new_project(Path(), tasks, [], [], [], None, {"train.epochs": 1}).params
    found = list(chain(*tasks))
    assert written.student.kind == "pooling-standardised"
    assert [student.settings for student in found] == 2 * [written.student]
    spelt_out = trainer(
        "ft", student=written.student.model_dump(), train=written.train.model_dump()
    )
    assert found[1].run == Checkpoint(spelt_out.train_step(tasks[1], "c", after="a-a").folder).run
    assert [student.settings.kind for student in chain(*tasks[::-1])] == 2 * ["pooling"]
    with pytest.raises(LogitbankError, match="Give each step the same `student`"):
        trainer("ft").train_step(tasks[1], "d", after="a-a")


@contextmanager
def as_a_careless_caller():
    torch.set_default_dtype(torch.float64)
    try:
        with torch.set_grad_enabled(False), torch.autocast("cpu"):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("mode", [torch.inference_mode, as_a_careless_caller])
def test_the_callers_modes_change_no_student_and_no_fitted_teacher(
    trainer, tasks, model_folder, mode
):
    task = read_task(tasks[0])

    def results(bank):
        model = trainer("online-ewc", bank=bank).train_step(task, f"{bank}-student")
        given = task.rows, task.answers(), model_folder("resnet"), f"{bank}.zarr"
        store = cache_llm(*given, fitted=SMALL_HEADS, bank=bank)
        return Checkpoint(model.folder).files, store.read(store.keys).tolist()

    plain = results("plain")
    with mode():
        assert results("other") == plain and not torch.is_grad_enabled()


def test_an_own_student_with_a_text_encoder_learns_by_lmt_recall(trainer, tasks):
    code, text = REPOSITORY / "examples/student.py", tiny_encoders.save("bert", Path("bert"))
    own = trainer(
        "lmt-recall", {"text_encoder": text}, student={"kind": "conv-gru", "width": 8}, code=code
    )
    state, table = torch.get_rng_state(), table_for(tasks)
    second = own.train_step(tasks[1], "2", after=own.train_step(tasks[0], "1"), teachers=table)
    assert torch.equal(state, torch.get_rng_state())
    shutil.rmtree(text)
    rows = read_task(tasks[1]).split("test")
    assert Model("2", code).predict(rows).equals(second.predict(rows))
    assert json.loads(Path("2/student.json").read_text())["student"]["settings"]["width"] == 8


def test_a_test_row_that_an_earlier_step_trained_on_is_refused(trainer, tasks):
    first = trainer("ft").train_step(tasks[0], "1")
    seen = read_task(tasks[0]).split("train")[0].path
    shutil.copyfile(seen, read_task(tasks[1]).split("test")[0].path)
    with pytest.raises(LogitbankError, match="scores would be too high"):
        trainer("ft").train_step(tasks[1], "2", after=first)


@pytest.mark.parametrize("method", ["ft", "joint"])
def test_a_tasks_data_is_only_in_the_bank_of_its_own_step(trainer, tasks, method):
    keys = {row.image_key.encode() for row in read_task(tasks[0]).rows}
    first = trainer(method, bank="bank-1").train_step(tasks[0], "1")
    second = trainer(method, bank="bank-2").train_step(tasks[1], "2", after=first)
    assert holding(keys, Path("bank-1")) and not holding(keys, Path("bank-2"))
    together = trainer(method, bank="bank-1").train_step(tasks[1], "3", after=first)
    assert Checkpoint(second.folder).about["curves"] == Checkpoint(together.folder).about["curves"]


def test_rows_without_an_answer_are_not_marked_as_wrong(trainer, tasks):
    model, (row, *rows) = trainer("ft").train_step(tasks[0], "1"), read_task(tasks[0]).rows
    with pytest.raises(LogitbankError, match="1 of the rows have no true answer"):
        model.evaluate([replace(row, answer=""), *rows])


def test_a_step_after_one_that_has_since_been_replaced_is_refused(trainer, tasks):
    ft = trainer("ft")
    ft.train_step(tasks[1], "2", after=ft.train_step(tasks[0], "1"))
    edit_rows(tasks[0], lambda rows: rows[1:])
    ft.train_step(tasks[0], "1")
    with pytest.raises(LogitbankError, match="no longer at"):
        ft.train_step(tasks[1], "3", after="2")


def test_mistakes_are_named_and_no_folder_is_lost(trainer, tasks):
    first = trainer("ft").train_step(tasks[0], "1")
    with pytest.raises(LogitbankError, match="earlier step's student"):
        trainer("ft").train_step(tasks[1], "1", after=first)
    with pytest.raises(LogitbankError, match="trained by ft"):
        trainer("er").train_step(tasks[1], "2", after=first)
    with pytest.raises(LogitbankError, match="takes a frozen teacher"):
        trainer().train_step(tasks[1], "2", after=trainer().train_step(tasks[0], "lmt"))
    with pytest.raises(LogitbankError, match="Did you mean 'epochs'"):
        trainer(train={"epoch": 1})
    with pytest.raises(LogitbankError, match="Did you mean 'lwf'"):
        trainer("lfw")
    with pytest.raises(LogitbankError, match="learns its own words"):
        trainer("ft", {"text_encoder": "bert"}, student={"kind": "visualbert"})
    Path("1/notes.txt").write_text("mine")
    for out in ("1", tasks[0]):
        with pytest.raises(LogitbankError, match="exists and is not a student"):
            trainer("ft").train_step(tasks[0], out)
    assert Path("1/notes.txt").exists() and read_task(tasks[0])


@pytest.mark.parametrize("method", ["ft", "lmt-recall", "lmt-self"])
def test_each_epoch_is_reported_as_it_ends_and_the_student_stays_the_same(method, trainer, tasks):
    seen, banked, threads = [], [], torch.get_num_threads()

    def meddle(epoch):
        seen.append(epoch)
        banked.append(len(Bank("told").kept("runs")))
        torch.manual_seed(1), torch.set_grad_enabled(False), torch.set_num_threads(3)

    told = Checkpoint(trainer(method, bank="told", on_epoch=meddle).train_step("a", "1").folder)
    plain = Checkpoint(trainer(method).train_step("a", "plain").folder)
    assert told.about == plain.about and told.files == plain.files
    # The student was not yet finished. `lmt-self` has first trained another, which is not reported.
    assert torch.get_num_threads() == threads and set(banked) == {int(method == "lmt-self")}
    curves, epochs = plain.about["curves"], range(1, len(plain.about["losses"]) + 1)
    assert [(e.method, e.step, e.epoch) for e in seen] == [(method, 1, n) for n in epochs]
    assert [epoch.loss for epoch in seen] == plain.about["losses"]
    assert [epoch.validation_accuracy for epoch in seen] == curves["validation"]
    assert seen[1].terms == {name: values[1] for name, values in curves["terms"].items()}
    again = []
    trainer(method, on_epoch=again.append).train_step("a", "again")
    assert again == seen


def test_a_run_that_its_callback_stopped_resumes_and_reports_every_epoch(
    trainer, tasks, monkeypatch, capsys
):
    monkeypatch.setattr("logitbank.pipeline.training.loop.SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr("logitbank.pipeline.training.loop.SAVED_BYTES_A_SECOND", 1e99)
    train, unbroken, resumed = {"epochs": 3, "curves": False}, [], []
    trainer("ft", train=train, bank="other", on_epoch=unbroken.append).train_step("a", "whole")
    assert re.search(r"Learning a, seed 0: epoch 3/3, loss \d\.\d+,", capsys.readouterr().err)
    with pytest.raises(ZeroDivisionError):
        trainer("ft", train=train, on_epoch=lambda e: 1 / (e.epoch - 2)).train_step("a", "1")
    assert Bank().kept("unfinished")
    trainer("ft", train=train, on_epoch=resumed.append).train_step("a", "1")
    assert resumed == unbroken and [e.validation_accuracy for e in resumed] == [None] * 3
    with pytest.raises(LogitbankError, match="`on_epoch` is a function"):
        trainer(on_epoch=[print])


def test_a_notebook_shows_a_line_for_each_object(trainer, tasks):
    task = read_task("a")
    assert f"{len(task.split('train'))} train" in repr(task)
    for shown in map(repr, (task, table_for(tasks), trainer())):
        assert len(shown.replace(str(Path.cwd()), "")) < 120 and " at 0x" not in shown
