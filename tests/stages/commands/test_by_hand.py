"""A command by hand does what the same stage does in a project."""

import json
from pathlib import Path

import pytest
from helpers import contents, edit_rows, make_task, read_csv
from PIL import Image
from projects import banked, run, step_of

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline import api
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


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_no_entrance_takes_an_adapter_that_was_tuned_on_test_images(lvlm, capsys, suffix):
    """They are the same files, or were saved again."""
    task, adapter = make_task(Path("other"), 1), "work/adapters/lora"
    for n in range(2):
        image = Image.open(f"tasks/a/images/train-00{n}.png")
        image.save(task / f"images/test-00{n}{suffix}", compress_level=1, quality=95)
    edit_rows(
        task,
        lambda rows: [
            row | {"image": row["image"][:-4] + suffix} if row["split"] == "test" else row
            for row in rows
        ],
    )
    assert run("cache-llm", task, "--model", adapter, "--out", "s") == 1
    assert "was trained on test rows" in capsys.readouterr().err
    rows = api.read_task(task).split("train")
    with pytest.raises(LogitbankError, match="was trained on test rows"):
        api.cache_llm(rows, ["yes", "no"], adapter, "s")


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


@pytest.fixture
def assert_all_is_banked(monkeypatch):
    def run_with_no_model(command):
        before = banked()
        monkeypatch.setattr("logitbank.pipeline.scoring.fill.score_job", None)
        monkeypatch.setattr("logitbank.pipeline.vlm.model.LoadedVlm.on_cpu", None)
        monkeypatch.setattr("logitbank.pipeline.training.loop.Loop.run", None)
        assert run(*command.split()) == 0 and banked() == before

    return run_with_no_model


@pytest.mark.parametrize(
    "command",
    [
        "cache-features tasks/b --out f.h5 --encoder {encoder} --grid 2",
        "cache-llm tasks/b --out s.zarr --model {vlm}",
        "cache-teacher tasks/b --out s.zarr --student work/step-1/models/lmt++/seed-0 "
        "--features work/step-2/train/features/features.h5",
    ],
    ids=lambda command: command.split()[0],
)
def test_a_continual_project_has_banked_the_commands_work(
    project, model_folder, assert_all_is_banked, command
):
    assert_all_is_banked(
        command.format(encoder=model_folder("resnet"), vlm=model_folder("idefics3"))
    )


@pytest.mark.parametrize(
    "command",
    [
        "tune-lvlm a --out t --model {vlm} --adapter lora --epochs 1 --set rank=4 --set rate=0.02",
        "train-grounding a --out g --model work/adapters/lora --encoder {encoder} --grid 2 "
        "--epochs 1 --set width=16",
        "evaluate-lvlm a --model work/grounding/lora-aligned",
    ],
    ids=lambda command: command.split()[0],
)
def test_an_lvlm_project_has_banked_the_commands_work(
    small_lvlm, model_folder, assert_all_is_banked, command
):
    assert_all_is_banked(command.format(encoder=model_folder("resnet"), vlm=model_folder("llava")))
