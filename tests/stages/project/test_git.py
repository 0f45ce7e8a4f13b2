"""`git add .` in a project takes no patient's data."""

import re
import shutil
from pathlib import Path

import pytest
from helpers import edit_rows, make_task
from projects import run, set_params, shell

from logitbank.stages.project.params import load_yaml

PROJECTS_OWN = re.compile(r"\.dvc.*|\.gitignore|dvc\.yaml|params\.yaml|results/.*|notes\.md")


def leaked():
    Path("notes.md").write_text("The user's own, which Git should take.")
    shell("git add .")
    taken = shell("git ls-files -z").strip("\0").split("\0")
    assert "notes.md" in taken
    return [path for path in taken if not PROJECTS_OWN.fullmatch(path)]


@pytest.mark.parametrize("preset", [[], ["--preset", "lvlm"]], ids=str)
def test_a_task_in_the_projects_own_folder(tmp_path, model_folder, preset):
    make_task(tmp_path)
    Path("images/train-000.png").rename("FRAME.PNG")
    edit_rows(
        tmp_path,
        lambda rows: [r | {"image": "FRAME.PNG"} if "n-000" in r["image"] else r for r in rows],
    )
    assert run("init", ".", "--task", ".", "--teacher", model_folder("idefics3"), *preset) == 0
    assert leaked() == []


def test_a_task_that_is_copied_in_and_added_by_hand(project):
    make_task(project.root / "new")
    set_params(tasks=[*load_yaml(Path("params.yaml"))["tasks"], {"name": "new", "path": "new"}])
    assert leaked() == []
    Path("new/patients.txt").write_text("names")
    assert run("write-dvc") == 0 and leaked() == []


def test_a_task_that_is_copied_into_the_demo(tmp_path):
    assert run("init", ".") == 0
    make_task(tmp_path / "mine")
    assert leaked() == []


@pytest.mark.parametrize("name", ["frames/one.png", "frames/IM0001", "scan.[raw]", "IM0001"])
def test_images_that_a_table_names_elsewhere_in_the_project(project, name):
    Path("frames").mkdir()
    shutil.move("tasks/a/images/train-000.png", name)
    edit_rows(
        Path("tasks/a"),
        lambda rows: [r | {"image": f"../../{name}"} if "n-000" in r["image"] else r for r in rows],
    )
    assert run("survey") == 0 and leaked() == []
    ignored = Path(".gitignore").read_text()
    assert run("survey") == 0 and Path(".gitignore").read_text() == ignored


def test_stores_features_and_pictures_made_by_hand(project, model_folder):
    assert run("cache-llm", "tasks/b", "--model", model_folder("idefics3"), "--out", "b.zarr") == 0
    encoder = "--encoder", model_folder("resnet"), "--grid", 2
    assert run("cache-features", "tasks/b", *encoder, "--out", "b.h5") == 0
    assert run("explain", "--step", 2, "--out", "row.png") == 0
    assert leaked() == []
