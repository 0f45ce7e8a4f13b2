"""How a project takes a teacher of the user's own, and shows several teachers."""

from pathlib import Path

import numpy as np
import pytest
from helpers import REPOSITORY
from projects import run, run_dvc, run_stages, set_params, step_of

from logitbank.pipeline.api import import_scores, read_task
from logitbank.stages.continual.explanation import explained
from logitbank.stages.project.params import load_yaml

pytestmark = pytest.mark.slow


def add_teacher(folder):
    (folder / "teachers").mkdir(parents=True)
    (folder / "teachers/mine.py").write_text((REPOSITORY / "examples/teacher.py").read_text())


def test_init_finds_a_teacher_by_its_name(task):
    add_teacher(Path("new"))
    assert run("init", "new", "--task", task, "--teacher", "mine") == 0
    assert load_yaml(Path("new/params.yaml"))["teacher"]["model"] == "teachers/mine.py"


def test_the_report_and_explain_tell_teachers_of_one_name_apart(project):
    add_teacher(Path())
    set_params(teacher={"model": "mine", "others": ["mine"]})
    run_stages()
    assert "the mean of theirs" in Path("results/tables/weights.md").read_text()
    table = explained(step_of(2).rows("train")[0], step_of(2), None, None)[0]
    assert [name.partition(",")[0] for name in table.columns[1:3]] == ["mine (1)", "mine (2)"]


def test_retire_names_the_store_that_it_leaves(tracked, capsys):
    rows, answers = read_task("tasks/b").rows, read_task("tasks/b").answers()
    logits = np.random.default_rng(0).normal(size=(len(rows), len(answers)))
    import_scores(rows, answers, logits, "b.zarr")
    tasks = load_yaml(Path("params.yaml"))["tasks"]
    tasks[1]["other_teachers"] = ["b.zarr"]
    set_params(tasks=tasks)
    assert run_dvc("repro") == 0 and run("retire", "b", "--yes") == 0
    assert "b.zarr, which scores its rows" in capsys.readouterr().out
