"""A new kind of teacher is one file, as the top of this one is, and one line in `MODEL_KINDS`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from helpers import make_task
from projects import cells_scored, run, run_stages, set_params, shrink, step_of

from logitbank.pipeline.api import Store, read_task
from logitbank.pipeline.scoring import teacher_choice
from logitbank.pipeline.teachers.base import Teacher, TeacherSpec


@dataclass(frozen=True)
class LengthSpec(TeacherSpec):
    """A folder whose file `factor` holds a number, by which each answer's length is multiplied."""

    folder: Path

    @classmethod
    def requested(cls, request):
        folder = Path(request.model)
        return cls(folder.resolve()) if (folder / "factor").is_file() else None

    @property
    def name(self):
        return self.folder.name

    @property
    def recipe(self):
        return {"kind": "length", "factor": float((self.folder / "factor").read_text())}

    def load(self):
        return LengthTeacher(self.recipe["factor"])


@dataclass(frozen=True)
class LengthTeacher(Teacher):
    factor: float

    def score(self, rows, answers):
        lengths = [[len(answer) * len(row.question) for answer in answers] for row in rows]
        return self.factor * np.array(lengths, np.float32)


@pytest.fixture(autouse=True)
def one_line(monkeypatch):
    kinds = {"length": LengthSpec, **teacher_choice.MODEL_KINDS}
    monkeypatch.setattr(teacher_choice, "MODEL_KINDS", kinds)
    Path("lengths").mkdir()
    Path("lengths/factor").write_text("0.5")


def assert_holds_its_scores(store, rows):
    expected = [[len(answer) * len(row.question) / 2 for answer in store.labels] for row in rows]
    assert store.teacher == {"name": "lengths", "kind": "length", "factor": 0.5}
    np.testing.assert_array_equal(store.read([row.key for row in rows], store.labels), expected)


def test_the_command_caches_it(tmp_path):
    task = make_task(tmp_path / "task", 0)
    assert run("cache-llm", task, "--model", "lengths", "--out", "scores.zarr") == 0
    assert_holds_its_scores(Store("scores.zarr"), read_task(task).split("train"))


@pytest.mark.slow
def test_it_teaches_in_a_project_and_gc_keeps_its_cells(tmp_path, model_folder, capsys):
    first, task = (make_task(tmp_path / name, n) for n, name in enumerate("ab"))
    tasks = "--task", first, "--task", task
    assert run("init", ".", *tasks, "--method", "lmt++", "--teacher", "lengths") == 0
    shrink(Path(), model_folder("resnet"))
    set_params(compute={"workers": 1})
    assert run("write-dvc") == 0
    run_stages()
    step = step_of(2)
    assert_holds_its_scores(Store(step.vlm_store), step.rows("train"))
    assert step.weights("lmt++", 0)["acc_llm"] == pytest.approx(Store(step.vlm_store).accuracy)

    assert run("gc", "--yes") == 0
    capsys.readouterr()
    assert run("cache-llm", task, "--model", "lengths", "--out", "again.zarr") == 0
    assert cells_scored(capsys.readouterr().err) == 0
