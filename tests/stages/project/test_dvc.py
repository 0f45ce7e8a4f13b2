"""Projects under the real DVC. Each test tells one long story, as each `dvc repro` is slow."""

import json
from pathlib import Path

import pytest
from helpers import (
    contents,
    edit_rows,
    flip_bit,
    make_task,
    noise_image,
)
from projects import (
    cells_scored,
    commit_all,
    rerun,
    run,
    run_dvc,
    set_params,
    shell,
    shrink,
    stages_run,
    students_trained,
)

from logitbank.cache.store import Store


@pytest.fixture
def tasks(tmp_path):
    return [make_task(tmp_path / name, n) for n, name in enumerate("abc")]


@pytest.fixture
def start(tmp_path, model_folder, monkeypatch):
    def project_of(name, tasks):
        listed = [word for folder in tasks for word in ("--task", folder)]
        assert (
            run(
                "init",
                tmp_path / name,
                *listed,
                "--method",
                "lmt++",
                "--method",
                "ft",
                "--teacher",
                model_folder("idefics3"),
            )
            == 0
        )
        monkeypatch.chdir(tmp_path / name)
        shrink(Path(), model_folder("resnet"))
        return tmp_path / name

    return project_of


def test_repro_pays_only_for_what_changed(start, tasks, tmp_path):
    noise_image(tasks[1] / "frame.bmp", 0)
    edit_rows(tasks[1], lambda rows: [*rows, rows[0] | {"image": "frame.bmp"}])
    project = start("project", tasks[:2])
    shell("dvc repro")
    assert stages_run(shell("dvc repro")) == ["survey"]
    metrics = json.dumps(json.loads(shell("dvc metrics show --json")))
    assert '"beta_i"' in metrics and '"val_macro_f1"' in metrics
    assert '"method": "lmt++"' in shell("dvc plots show --show-vega results/accuracy.csv")

    (tasks[1] / "frame.bmp").rename("away.bmp")
    failed = shell("dvc repro", check=False)
    assert stages_run(failed) == ["survey"] and "frame.bmp is missing" in failed
    Path("away.bmp").rename(tasks[1] / "frame.bmp")

    shell(["dvc", "remote", "add", "--default", "remote", tmp_path / "remote"])
    shell("dvc push")
    commit_all(project)
    shell("dvc exp run --queue --name queued -S student.width=8")
    shell("dvc exp run --run-all")
    shell("dvc exp apply queued && git diff --quiet results/summary.csv", check=False)
    shell("git checkout . && dvc checkout --force")
    # The queued run left its students in the project's own bank.
    changes = "-S student.width=8 -S 'options={lmt++:{rate_factor:0.5}}'"
    swept = shell(f"dvc exp run --temp {changes}")
    assert students_trained(swept) == [0, 1] and cells_scored(swept) == 0

    shell(["git", "clone", project, tmp_path / "clone"])
    shell("dvc pull", tmp_path / "clone")
    flip_bit(tasks[1] / "frame.bmp")
    labels = [len(Store(path).labels) for path in project.glob("work/step-2/**/*.zarr")]
    changed = shell("dvc repro", tmp_path / "clone")
    assert cells_scored(changed) == 1 + sum(labels)
    assert students_trained(changed) == [2]


@pytest.mark.parametrize("link", ["symlink", "hardlink"])
def test_a_stage_by_hand_never_writes_into_dvcs_cache(tracked, capsys, link):
    assert run_dvc("config", "cache.type", link) == run_dvc("checkout", "--relink") == 0
    assert Path("work/step-2/weights.json").is_symlink() == (link == "symlink")
    before = contents(Path(".dvc/cache"))
    set_params(features={"grid": 1}, distill={"alpha": 0.5})
    assert rerun(capsys)[1] == [2, 2, 2]
    assert contents(Path(".dvc/cache")) == before
