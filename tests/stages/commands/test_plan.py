"""`plan` says what the run then does."""

import json
import re
from pathlib import Path

import pytest
from helpers import edit_rows, noise_image, read_csv
from projects import cells_scored, run, run_stages, set_params, step_of, students_trained

from logitbank.cache.files import read_json


@pytest.fixture
def plan(capsys):
    def stages(*arguments):
        capsys.readouterr()
        assert run("plan", *arguments, "--json") == 0
        return {item.pop("stage"): item for item in json.loads(capsys.readouterr().out)["stages"]}

    return stages


def left(stages):
    return {name: item["to_do"] for name, item in stages.items() if item["to_do"]}


def test_for_cache_llm(plan, task, model_folder, capsys, monkeypatch):
    monkeypatch.setattr("logitbank.pipeline.scoring.estimate.TRIAL_SECONDS", 0)
    given = task, "--model", model_folder("instructblip")
    Path("labels.txt").write_text("kidney\nunheard of")
    assert run("cache-llm", *given, "--labels", "labels.txt", "--out", "s.zarr") == 0
    edit_rows(task, lambda rows: [*rows, *(r | {"question": f"{r['question']}?"} for r in rows)])
    planned = plan(*given)["cache-llm"]
    assert planned["seconds"] > 0 and plan(*given, "--no-trial")["cache-llm"]["seconds"] is None
    assert run("cache-llm", *given, "--out", "s.zarr", "--json") == 0
    done = json.loads(capsys.readouterr().out)
    assert (planned["to_do"], planned["cached"]) == (done["scored"], done["reused"])
    assert min(done["scored"], done["reused"]) > 0 == plan(*given)["cache-llm"]["seconds"]


def test_a_repeated_row_is_not_counted_as_cached(plan, task, model_folder):
    given = task, "--model", model_folder("instructblip"), "--no-trial"
    once = plan(*given)
    edit_rows(task, lambda rows: 2 * rows)
    assert plan(*given) == once and once["cache-llm"]["cached"] == 0


def test_for_a_project(plan, project, capsys, monkeypatch):
    assert not left(plan())
    set_params(seeds=[0, 1])
    assert left(plan("--no-trial")) == {f"train-student-{step}": 2 for step in (1, 2, 3)}

    set_params(seeds=[0])
    noise_image(Path("tasks/c/new.png"), 0)
    edit_rows(Path("tasks/c"), lambda rows: [*rows, rows[0] | {"image": "new.png"}])
    assert list(left(plan("--no-trial"))) == ["cache-features-3", "cache-llm-3", "train-student-3"]
    # The trial keeps what it scores, which is the new image and some of the new questions.
    monkeypatch.setattr("logitbank.pipeline.scoring.estimate.TRIAL_SECONDS", 0)
    asked = [r | {"question": f"{r['question']}?"} for r in read_csv(Path("tasks/c/qa.csv"))]
    edit_rows(Path("tasks/c"), lambda rows: [*rows, *(r for r in asked if r["split"] == "train")])
    planned = plan()
    assert list(left(planned)) == ["cache-llm-3", "train-student-3"]
    assert all(bool(item["seconds"]) == bool(item["to_do"]) for item in planned.values())
    assert run("prepare", "--step", 3) == run("cache-llm", "--step", 3) == 0
    assert cells_scored(capsys.readouterr().err) == planned["cache-llm-3"]["to_do"]
    run_stages()
    assert students_trained(capsys.readouterr().err) == [0, 0, planned["train-student-3"]["to_do"]]
    assert run("plan") == 0 and "0 to run" in capsys.readouterr().out


def test_a_teachers_accuracy_is_the_one_that_training_weighs_it_by(plan, project):
    set_params(distill={"transform": "normalised", "candidates": "question"})
    (trial,) = plan("--no-trial")["cache-llm-2"]["trials"]
    assert run("weights", "--step", 2) == 0
    assert trial["accuracy"] == pytest.approx(step_of(2).weights("lmt++", 0)["acc_llm"])
    assert trial["reading"] == "read as `normalised` among the question's answers"


def test_transfer_teachers_are_tried_and_a_fitted_one_on_a_sample(taught, capsys, monkeypatch):
    monkeypatch.setattr("logitbank.pipeline.step.fitted_heads.TRIAL_FRAMES", 3)
    noise_image(Path("b/new.png"), 0)
    edit_rows(Path("b"), lambda rows: [*rows, rows[0] | {"image": "new.png"}])
    assert run("plan") == 0
    first, second = capsys.readouterr().out.split("cache-features-2", 1)
    assert re.search(
        r"fitted is right on \d+% .* of 22 training rows, out of fold[^,]*,[^,]*\n", first
    )
    accuracy = read_json(step_of(1).transfer_file)["others"][0]["accuracy"]
    assert first.count("idefics3 is right") == first.count(f"3 is right on {accuracy:.0%} (") == 1
    assert re.search("heads? cached, [1-3] to do", second)
    assert "with heads and floor from those rows alone" in second


@pytest.mark.slow
def test_for_an_lvlm_project(plan, task, model_folder):
    assert (
        run("init", ".", "--preset", "lvlm", "--task", task, "--teacher", model_folder("llava"))
        == 0
    )
    small = {"encoder": str(model_folder("resnet")), "grid": 2}
    set_params(features=small, tuning={"epochs": 2}, grounding={"epochs": 1})
    planned = plan()
    assert list(left(planned).values()) == [8, 8, 7, 7, 7, 7, 3, 8]
    # The trial has encoded the four training images, and kept them.
    assert planned["train-grounding: features"]["cached"] == 4
    assert all(item["seconds"] > 0 for item in planned.values())
    run_stages()
    assert not left(plan())
    set_params(tuning={"placement": "low-rank"})
    expected = {"tune-lvlm: vp-lora": 8, "cache-replies: vp-lora": 7, "train-grounding": 2}
    assert left(plan("--no-trial")) == expected
