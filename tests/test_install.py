"""The package as a user installs it."""

import os
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from helpers import make_task, read_csv
from projects import shell, shrink


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_a_project(checkout, tmp_path, model_folder, monkeypatch, source):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    requirement = f"git+{checkout.as_uri()}"
    if source == "wheel":
        shell([sys.executable, "-m", "build", "--outdir", tmp_path / "dist", checkout])
        (requirement,) = (tmp_path / "dist").glob("*.whl")
        sources = shell("git ls-files cache pipeline stages", checkout).split()
        assert {f"logitbank/{name}" for name in sources} <= set(
            zipfile.ZipFile(requirement).namelist()
        )
    venv = tmp_path / "an environment"
    shell([sys.executable, "-m", "venv", "--without-pip", venv])
    pip = sys.executable, "-m", "pip", "--python", venv / "bin/python"
    shell([*pip, "install", "--no-deps", requirement])
    # The dependencies are borrowed. The editable install is not, as .pth files do not chain.
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(
        sysconfig.get_path("purelib")
    )
    monkeypatch.setenv("PATH", str(venv / "bin"), prepend=os.pathsep)
    assert str(venv) in shell("python -c 'import logitbank.cache as c; print(c.__file__)'")

    if source == "git":
        # pip has built the same wheel, so the project is run only once.
        assert "--task" in shell("logitbank init --help")
        return
    tasks = [make_task(tmp_path / f"task {n}", n) for n in range(2)]
    listed = [word for task in tasks for word in ("--task", task)]
    shell(["logitbank", "init", "my project", *listed, "--teacher", model_folder("instructblip")])
    shrink(Path("my project"), model_folder("resnet"))
    shell("dvc repro", "my project")
    assert read_csv(Path("my project/results/summary.csv"))[-1]["task"] == tasks[-1].name


def test_help_imports_nothing_heavy():
    script = "import sys, logitbank.stages.app; print(*sys.modules)"
    assert not {"torch", "numpy", "pydantic", "dvc"} & set(
        shell([sys.executable, "-c", script]).split()
    )
