"""`yes` and `yes.` are one answer, also in what was stored while they were two."""

from pathlib import Path

import numpy as np
import pytest
from helpers import edit_rows, made_up_rows, make_task, read_csv
from projects import (
    RECALLING,
    run,
    run_dvc,
    run_stages,
    set_params,
    start_project,
    step_of,
)

from logitbank.cache.features import Features
from logitbank.cache.selection import LooseCells
from logitbank.cache.store import Store
from logitbank.pipeline.api import WithLogits, cache_llm, read_task
from logitbank.pipeline.data import rows as rows_module
from logitbank.pipeline.data.prepared import _parsed_rows
from logitbank.pipeline.data.rows import answer_name
from logitbank.pipeline.scoring.features import write_scores
from logitbank.pipeline.settings import DistillSettings
from logitbank.pipeline.students.factory import load_student, logits_of
from logitbank.pipeline.training.targets import CachedTeacher
from logitbank.stages.continual.results import gather_results
from logitbank.stages.kinds import open_continual


@pytest.mark.parametrize(
    ("text", "name"),
    [
        *((text, "yes") for text in ("Yes.", "Yes!", "yes .", "yes...", "YES\u2026", "yes._")),
        *(("是。", "是"), ("是\uff01", "是"), ("3.5.", "3.5"), ("C++.", "c++"), ("E.g.!", "e.g.")),
        ("It cuts. It holds.", "it cuts. it holds"),
        *((text, text) for text in ("3.5", ".5", "...", "?", "!", "yes?", "b.i.d.", "c++")),
    ],
)
def test_only_the_end_of_a_sentence_is_dropped(text, name):
    assert answer_name(text) == name == answer_name(name)


def test_a_stored_column_with_a_full_stop_serves_for_its_answer(bank):
    rows, loss = made_up_rows([0]), np.array([[1, 2, 4], [4, 2, 1]], np.float32)
    cells = LooseCells([row.key for row in rows], ["no", "no.", "yes."], loss.__getitem__)
    write_scores(Path("old.zarr"), cells, rows, {"name": "old", "kind": "vlm"})
    copy = cache_llm(rows, ["no", "yes"], "old.zarr", "copy.zarr")
    # The copy says which text was scored, so the bank never takes these cells for those of `yes`.
    assert copy.labels == ["no", "yes."]
    wanted = [[1, 0.25], [0.25, 1]]
    for store in (Store("old.zarr"), copy):
        reading = DistillSettings(transform="inverse")
        teacher = CachedTeacher(store, rows, {"no": "no", "yes": "yes"}, reading)
        targets = teacher.targets_for(store, rows)
        assert targets.answers == ["no", "yes"] and targets.logits[:].tolist() == wanted
        dataset = WithLogits("ab", rows, store, answers=["no", "yes"])
        assert [dataset[n][1].tolist() for n in range(2)] == wanted


def test_a_project_that_was_frozen_with_full_stops_goes_on(model_folder, monkeypatch, capsys):
    tasks = [make_task(Path(name).resolve(), n, train=2) for n, name in enumerate("ab")]

    def with_stops(rows):
        # `yes` is spelled in both ways in the training rows, and with a stop in the test rows.
        texts = ("Yes.", "No.", "yes")
        answers = [texts[n % (3 if row["split"] == "train" else 2)] for n, row in enumerate(rows)]
        return [row | {"answer": text} for row, text in zip(rows, answers, strict=True)]

    for task in tasks:
        edit_rows(task, with_stops)
    monkeypatch.chdir(start_project(Path("project"), tasks, model_folder))
    set_params(methods=["lmt++", "lmt-recall"], options={"lmt-recall": RECALLING})
    with monkeypatch.context() as released:
        released.setattr(rows_module, "without_stop", str)
        assert run("write-dvc") == 0
        assert run_dvc("repro") == 0 and run("retire", "a", "--yes") == 0
    _parsed_rows.cache_clear()
    assert step_of(1).checkpoint("lmt++", 0).answers == ["no.", "yes", "yes."]

    capsys.readouterr()
    assert run("write-dvc") == 0
    run_stages()
    # The text `no` is new to the teacher, and `yes` is not.
    assert "2 answers for 8 rows: 8 scored, 8 reused" in capsys.readouterr().err
    step = step_of(2)
    assert step.checkpoint("lmt++", 0).answers == ["no.", "yes", "yes."]
    trained = [row.answer for task in tasks for row in read_task(task).split("train")]
    assert step.answer_counts() == {name: trained.count(name) for name in ("no", "yes")}

    # The frozen step is marked as the later one is, or forgetting would seem less than it is.
    results = gather_results(open_continual())
    tested = results.measures.query("task == 'a' and split == 'test' and type == ''")
    truth = [row.answer for row in read_task(tasks[0]).split("test")]
    assert len(tested) == 4
    for line in tested.itertuples():
        student = load_student(step_of(line.step).checkpoint(line.method, 0))
        logits = logits_of(student, step_of(1).rows("test"), Features(step_of(1).features("test")))
        said = [student.answers[n].rstrip(".") for n in logits.argmax(1)]
        assert line.accuracy == pytest.approx(np.mean(np.array(said) == truth))
    lines = read_csv(Path("results/predictions.csv"))
    assert {line[part] for line in lines for part in ("answer", "prediction")} == {"no", "yes"}
