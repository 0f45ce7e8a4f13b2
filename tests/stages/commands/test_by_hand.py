"""A command by hand does what the same stage does in a project."""

import json
from pathlib import Path

from helpers import contents, edit_rows, read_csv
from projects import run, step_of

from logitbank.pipeline.report import lvlm as lvlm
from logitbank.stages.project.params import load_yaml


def test_by_hand_gives_the_lvlm_projects_scores(lvlm, capsys):
    line = next(
        n
        for n in read_csv(Path("results/lvlm.csv"))
        if (n["adapter"], n["aligned"]) == ("lora", "True")
    )
    patches = "--encoder", load_yaml(Path("params.yaml"))["features"]["encoder"], "--grid", 2
    sizes = "--epochs", 2, "--set", "width=16"
    assert (
        run(
            "train-grounding",
            "tasks/a",
            "--model",
            "work/adapters/lora",
            "--out",
            "g",
            *patches,
            *sizes,
        )
        == 0
    )
    assert run("evaluate-lvlm", "tasks/a", "--model", "g", "--json") == 0
    scores = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert all(scores[name] == float(line[name]) for name in ("accuracy", "macro_f1", "miou"))

    edit_rows(Path("tasks/a"), lambda rows: [row | {"split": "test"} for row in rows])
    Path("labels.txt").write_text("yes\nno")
    for command in (
        ["evaluate-lvlm", "--model", "g"],
        [
            "cache-llm",
            "--model",
            "g/adapter",
            "--out",
            "s",
            "--split",
            "test",
            "--labels",
            "labels.txt",
        ],
    ):
        assert run(*command, "tasks/a") == 1
    assert capsys.readouterr().err.count("would leak them") == 2


def test_the_stages_give_the_same_by_hand(project):
    step = step_of(2)
    encoder = step.project.params.features.encoder
    assert run("prepare", "tasks/b", "--out", "hand", "--bank", "other") == 0
    assert Path("hand/totals.json").read_bytes() == step.prepared.totals_file.read_bytes()
    assert run("cache-features", "tasks/b", "--out", "f.h5", "--encoder", encoder, "--grid", 2) == 0
    student = "work/step-1/models/ft/seed-0"
    by_hand = ["--student", student, "--features", "f.h5", "--out", "s", "--bank", "other"]
    assert run("cache-teacher", "tasks/b", *by_hand) == 0
    assert contents(Path("s")) == contents(step.past_stores / "lmt++/seed-0/step-1.zarr")
    assert run("prepare", "tasks/b", "--out", "tasks") == 1
