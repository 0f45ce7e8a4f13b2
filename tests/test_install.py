"""The package as a user installs it, and the README as a newcomer follows it."""

import os
import re
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from helpers import REPOSITORY, code_blocks, make_task, read_csv
from projects import commit_all, shell, shrink

HOME = Path.home()


@pytest.fixture
def checkout(tmp_path):
    """A copy of the working tree, with nothing that Git ignores."""
    copy = tmp_path / "a checkout"
    for name in shell("git ls-files -z --cached --others --exclude-standard", REPOSITORY).split(
        "\0"
    ):
        if name and name != "dvc.lock" and (REPOSITORY / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(REPOSITORY / name, copy / name, follow_symlinks=False)
    shell("git init -q", copy)
    commit_all(copy)
    return copy


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_a_project(checkout, tmp_path, model_folder, monkeypatch, source):
    requirement = f"git+{checkout.as_uri()}"
    if source == "wheel":
        shell([sys.executable, "-m", "build", "--outdir", tmp_path / "dist", checkout])
        (requirement,) = (tmp_path / "dist").glob("*.whl")
        sources = shell("git ls-files cache pipeline stages", checkout).split()
        assert {f"logitbank/{name}" for name in sources} <= set(
            zipfile.ZipFile(requirement).namelist()
        )
    venv = tmp_path / "an environment"
    shell([sys.executable, "-m", "venv", venv])
    shell([venv / "bin/pip", "install", "--no-deps", requirement])
    # The dependencies are borrowed. The editable install is not, as .pth files do not chain.
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(
        sysconfig.get_path("purelib")
    )
    monkeypatch.setenv("PATH", str(venv / "bin"), prepend=os.pathsep)
    assert str(venv) in shell("python -c 'import logitbank.cache as c; print(c.__file__)'")

    tasks = [make_task(tmp_path / f"task {n}", n) for n in range(2 if source == "wheel" else 1)]
    listed = [word for task in tasks for word in ("--task", task)]
    shell(["logitbank", "init", "my study", *listed, "--teacher", model_folder("instructblip")])
    shrink(Path("my study"), model_folder("resnet"))
    shell("dvc repro", "my study")
    assert read_csv(Path("my study/results/summary.csv"))[-1]["task"] == tasks[-1].name


def test_the_readme_gets_a_newcomer_to_the_demo_and_to_their_own_data(
    checkout, tmp_path, monkeypatch
):
    demo, own_data, by_hand = code_blocks("README.md", "sh")[:3]
    # This environment stands in for the one that `make` would spend minutes installing again.
    monkeypatch.setenv("MAKEFLAGS", "PYTHON=false")
    (checkout / ".venv").mkdir()
    (checkout / ".venv/bin").symlink_to(sysconfig.get_path("scripts"))
    (checkout / ".venv/.installed").touch()
    printed = shell(["bash", "-ec", demo], checkout)
    assert re.search(r"lmt\+\+ +0\.\d{3}.*question only.*Synthetic demo data", printed, re.DOTALL)
    assert "Synthetic demo data" in (checkout / "results/report.html").read_text()
    summary = read_csv(checkout / "results/summary.csv")
    assert all(row["task"].startswith("synthetic") for row in summary)
    assert float(summary[0]["accuracy"]) > 0.7
    assert shell("git status --porcelain", checkout) == "?? dvc.lock\n"

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path(HOME, ".cache/huggingface"))))
    for n, name in enumerate(["kidney", "liver"]):
        make_task(tmp_path / "data" / name, n, train=2, test=1)
    shell(["bash", "-ec", own_data + by_hand], checkout)
    assert read_csv(tmp_path / "study/results/summary.csv")[-1]["task"] == "liver"

    (example,) = code_blocks("docs/python.md", "python")
    assert "loss" in shell([sys.executable, "-c", example], tmp_path / "study")


def test_imports_run_one_way(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY / ".typing"))
    assert "7 kept, 0 broken" in shell("lint-imports --no-cache", REPOSITORY)


def test_help_imports_nothing_heavy():
    script = "import sys, logitbank.stages.app; print(*sys.modules)"
    assert not {"torch", "numpy", "pydantic", "dvc"} & set(
        shell([sys.executable, "-c", script]).split()
    )
