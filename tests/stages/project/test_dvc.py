"""Projects under the real DVC. Each test tells one long story, as each `dvc repro` is slow."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import contents, edit_rows, files_in, flip_bit, make_task, noise_image, read_csv
from projects import (
    cells_scored,
    commit_all,
    run,
    run_stages,
    set_params,
    shell,
    shrink,
    stages_run,
    students_trained,
)

from logitbank.cache.bank import Bank
from logitbank.cache.features import Features
from logitbank.cache.store import Store
from logitbank.pipeline.data.task import read_task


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


def test_a_retired_task_is_gone_and_learning_goes_on_as_if_it_were_not(start, tasks, capsys):
    rows = read_task(tasks[1]).split("train")
    project = start("project", tasks[:2])
    assert run("retire", "b", "--yes") == 1
    shell("dvc repro cache-features-2 cache-llm-2")
    store = Store("work/step-2/train/vlm/scores.zarr")
    traces = [
        *(key.encode() for row in rows for key in (row.key, row.image_key)),
        Features("work/step-2/train/features/features.h5").read([rows[-1].image_key]).tobytes(),
        (store.path / "loss" / "c.0.0").read_bytes(),
    ]

    def holding_traces():
        return [f for f in files_in(project) if any(trace in f.read_bytes() for trace in traces)]

    # Every training image is replaced, as when they are made anonymous after a first run.
    for n, image in enumerate(sorted(tasks[1].glob("images/train-*"))):
        noise_image(image, n)
    traces += [row.image_key.encode() for row in read_task(tasks[1]).split("train")]
    shell("dvc repro")
    assert {file.relative_to(project).parts[0] for file in holding_traces()} == {
        ".dvc",
        ".logitbank",
        "work",
    }
    unbroken = start("unbroken", tasks)
    run_stages()

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        own_files, before = contents(tasks[1]), contents(project / "work")
        assert "will be removed" in shell("echo n | logitbank retire b", check=False)
        assert contents(project / "work") == before
        assert run("retire", tasks[1], "--yes") == 0
        assert not holding_traces() and contents(tasks[1]) == own_files
        assert run("verify", Bank().root) == 0
        assert run("retire", "a", "--yes") == 0
        for task in tasks[:2]:
            shutil.rmtree(task)

        for change in ({"seeds": [0, 1]}, {"train": {"epochs": 3}}):
            params = Path("params.yaml").read_text()
            set_params(**change)
            assert run("survey") == 1 and "b, which is retired" in capsys.readouterr().err
            Path("params.yaml").write_text(params)

        assert run("add-task", tasks[2]) == 0
        ran = stages_run(shell("dvc repro"))
        assert {stage for stage in ran if not stage.endswith("-3")} == {"survey", "report"}
        for name in ("summary.csv", "weights.csv", "predictions.csv"):
            assert read_csv(project / "results" / name) == read_csv(unbroken / "results" / name)

        traces = [b"images/test-000.png,What organ is being operated on?,kidney"]
        traces += [key.encode() for key in Features("work/step-1/test/features/features.h5").keys]
        assert run("retire", "a", "--held-out", "--yes") == 0
        shell("dvc repro")
        assert not holding_traces()
        assert read_csv(Path("results/summary.csv")) == read_csv(unbroken / "results/summary.csv")
        assert run("evaluate", "--step", 3) == 0 and run("report") == 0
        assert "Later steps leave out a," in " ".join(capsys.readouterr().out.split())
