"""How a project takes a teacher of the user's own, and shows several teachers."""

from pathlib import Path

import pytest
from helpers import REPOSITORY
from projects import run

from logitbank.stages.project.params import load_yaml

pytestmark = pytest.mark.slow


def add_teacher(folder):
    (folder / "teachers").mkdir(parents=True)
    (folder / "teachers/mine.py").write_text((REPOSITORY / "examples/teacher.py").read_text())


def test_init_finds_a_teacher_by_its_name(task):
    add_teacher(Path("new"))
    assert run("init", "new", "--task", task, "--teacher", "mine") == 0
    assert load_yaml(Path("new/params.yaml"))["teacher"]["model"] == "teachers/mine.py"
