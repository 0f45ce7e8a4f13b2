"""`git add .` in a project takes no patient's data."""

import re
import shutil
from pathlib import Path

import pytest
from helpers import REPOSITORY, edit_rows, make_task
from projects import run, run_dvc, set_params, shell

from logitbank.stages.project.params import load_yaml, save_yaml

PROJECTS_OWN = re.compile(r"\.dvc.*|\.gitignore|dvc\.yaml|params\.yaml|results/.*|README\.md")


def leaked():
    Path("README.md").write_text("The user's own, which Git should take.")
    shell("git add .")
    taken = shell("git ls-files -z").strip("\0").split("\0")
    assert "README.md" in taken
    return [path for path in taken if not PROJECTS_OWN.fullmatch(path)]


def put(*names):
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        name.write_text(f"# {name}")


DATA = [
    *(f"videos/case.{suffix}" for suffix in ("mts", "m4v", "WMV", "m2ts", "flv", "ts", "3gp")),
    *("IM0001", "scans/1.2.840.10008", "rows.parquet", "row.pdf", "notes.md", "look.ipynb"),
    *("cohort.zip", "names.txt", "data.py/IM0001", ".hidden/a.py", "teachers/logits.csv"),
    *("teachers/vlm/model.safetensors", "results/answers.csv", "results/predictions.csv"),
    *("results/figures/row.pdf", "results/tables/frame.png", "results/orders/frame.svg"),
    *("labels.yaml", "task/annotations.yaml", "raw/frame.yml", "raw/patients.toml"),
]
CODE = ["methods/mine.py", "lib/deep/helper.py", "run.sh", "teachers/teacher.safetensors"]
CODE += ["teachers/teacher.yaml", "pyproject.toml", ".github/workflows/checks.yml"]


@pytest.mark.parametrize("preset", [[], ["--preset", "lvlm"]], ids=str)
def test_git_takes_code_and_no_file_of_any_other_kind(task, model_folder, preset):
    assert run("init", ".", "--task", task, "--teacher", model_folder("idefics3"), *preset) == 0
    put(*DATA, *CODE, "results/report.html", "results/tables/final.tex")
    assert leaked() == sorted(CODE)
    # Only the page of an `lvlm` project shows images.
    shared = (
        ["results/tables/final.tex"]
        if preset
        else ["results/report.html", "results/tables/final.tex"]
    )
    assert shell("git ls-files results").split() == shared


@pytest.mark.parametrize("command", ["write-dvc", "survey"])
def test_an_older_project_keeps_its_users_lines_and_hears_what_git_has(project, capsys, command):
    Path(".gitignore").write_text("/.logitbank/\n/work/\n/tasks/\n")
    put("taken.mts")
    shell("git add taken.mts")
    lines = b"/secret.py\r\n# caf\xe9\r\n!/figure.png"
    Path(".gitignore").write_bytes(b"\xef\xbb\xbf" + lines)
    put("new.mts", "secret.py", "figure.png")
    assert run(command) == 0 and leaked() == ["figure.png", "taken.mts"]
    assert "would now ignore: taken.mts. If any" in capsys.readouterr().err
    assert Path(".gitignore").read_bytes().endswith(lines.replace(b"\r", b""))
    assert run(command) == 0 and "taken.mts" not in capsys.readouterr().err


def test_a_project_in_a_folder_of_a_larger_repository():
    put("study/README.md", "study/case.mts", "other/table.csv")
    shell("git init --quiet && git add study/README.md")
    assert run("init", "study") == 0
    shell("git add .")
    taken = shell("git ls-files").split()
    assert {"other/table.csv", "study/params.yaml"} < set(taken) and "study/case.mts" not in taken


def test_git_takes_what_dvc_leaves_to_it(project):
    graph, marks = load_yaml(Path("dvc.yaml")), {"cache": False}
    counting = {"cmd": "count", "outs": ["big.bin"], "metrics": [{"n-${item}.json": marks}]}
    graph["stages"]["count"] = {"foreach": ["a"], "do": counting}
    graph["stages"]["draw"] = {"cmd": "draw", "wdir": "mine", "outs": [{"plots": marks}]}
    graph["stages"]["name"] = {"foreach": ["m[1].csv"], "do": {"cmd": "name"}}
    graph["stages"]["name"]["do"]["outs"] = [{"${item}": marks}]
    save_yaml(Path("dvc.yaml"), graph)
    put("big.bin", "n-a.json", "mine/plots/n.svg", "m[1].csv", "m1.csv", "n-patient.json")
    assert run("write-dvc") == 0 and run_dvc("add", "tasks/a/qa.csv") == 0
    assert [name for name in leaked() if not name.endswith(".gitignore")] == [
        *("m[1].csv", "mine/plots/n.svg", "n-a.json", "tasks/a/qa.csv.dvc")
    ]


def test_this_checkout_ignores_none_of_its_source():
    assert shell("git ls-files --cached --ignored --exclude-standard", REPOSITORY) == ""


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
