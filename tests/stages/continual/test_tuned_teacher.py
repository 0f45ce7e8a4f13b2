"""A tuned model as the teacher of a step."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import edit_rows, read_csv
from projects import run, run_stages

from logitbank.cache.bank import Bank
from logitbank.cache.store import Store
from logitbank.pipeline import api
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.report import lvlm as lvlm
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.stages.project.params import load_yaml, save_yaml


class TestATunedTeacher:
    @pytest.fixture
    def teach(self, project, model_folder):
        def with_teacher(step, *given):
            tuning = "--model", model_folder("idefics3"), "--set", "rate=0.02", "--epochs", 8
            assert run("tune-lvlm", *given, "--out", "tuned", "--adapter", "lora", *tuning) == 0
            params = load_yaml(Path("params.yaml"))
            params["tasks"][step - 1]["teacher"] = "tuned"
            save_yaml(Path("params.yaml"), params)

        return with_teacher

    def test_of_the_current_task_is_weighed_on_validation_rows(self, teach):
        before = [Store(f"work/step-{n}/train/vlm/scores.zarr").fingerprint for n in (2, 3)]
        teach(2, "tasks/b")
        run_stages()
        second, third = (Store(f"work/step-{n}/train/vlm/scores.zarr") for n in (2, 3))
        assert second.fingerprint != before[0] and third.fingerprint == before[1]
        rows = read_task("tasks/b").split("val")
        best = VlmSpec.find("tuned").load().score(rows, second.labels).argmin(1)
        expected = np.mean(
            [second.labels[n] == row.answer for n, row in zip(best, rows, strict=True)]
        )
        weights = read_csv(Path("results/weights.csv"))[1]
        assert float(weights["acc_llm"]) == pytest.approx(expected) != second.accuracy
        assert json.loads(Path("work/step-2/teacher.json").read_text())["split"] == "val"
        assert run("gc", "--yes") == 0 and Bank().partition(second.fingerprint).shards()

    def test_of_an_earlier_task_is_weighed_on_training_rows(self, teach):
        teach(3, "tasks/b")
        run_stages()
        accuracy = Store("work/step-3/train/vlm/scores.zarr").accuracy
        assert float(read_csv(Path("results/weights.csv"))[2]["acc_llm"]) == pytest.approx(accuracy)
        assert not Path("work/step-3/train/vlm/validation.zarr").exists()

    @pytest.mark.parametrize(
        ("task", "split", "cause"),
        [
            ("c", "train", "rows of the later task c"),
            ("a", "test", "test rows of a"),
            ("b", "test", "test rows of b"),
            ("b", "train|val", "validation rows of b"),
        ],
    )
    def test_that_would_leak_is_refused(self, teach, capsys, task, split, cause):
        copy = shutil.copytree(Path("tasks", task), Path("copy"))
        edit_rows(
            copy,
            lambda rows: [
                r | {"split": "train", "question": "Reworded?"} for r in rows if r["split"] in split
            ],
        )
        teach(2, copy)
        assert run("survey") == run("cache-llm", "--step", 2) == 1
        assert capsys.readouterr().err.count(cause) == 2

    def test_that_met_the_validation_rows_is_refused_outside_a_project_too(self, teach, capsys):
        copy = shutil.copytree("tasks/b", Path("copy"))
        edit_rows(copy, lambda rows: [r | {"split": "train"} for r in rows if r["split"] != "test"])
        teach(2, copy)
        assert run("cache-llm", "tasks/b", "--model", "tuned", "--out", "s.zarr") == 1
        assert "was trained on validation rows of" in capsys.readouterr().err
        with pytest.raises(api.LogitbankError, match="was trained on validation rows of"):
            api.cache_llm(read_task("tasks/b").rows, ["yes", "no"], "tuned", "s.zarr")
        assert not Path("s.zarr").exists()

    def test_that_met_a_later_tasks_labels_in_conversations_is_refused(self, teach, server, capsys):
        shutil.copy("tasks/b/images/train-000.png", "tasks/c/images/train-000.png")
        edit_rows(Path("tasks/c"), lambda rows: [r for r in rows if "train-000" in r["image"]])
        assert run("write-conversations", "tasks/c", *server.options, "--out", "talks.json") == 0
        teach(2, "tasks/b", "--conversations", "talks.json")
        assert run("survey") == 1 and "the later task c" in capsys.readouterr().err

    def test_of_a_task_without_validation_rows_is_refused(self, teach, capsys):
        edit_rows(Path("tasks/b"), lambda rows: [row for row in rows if row["split"] != "val"])
        teach(2, "tasks/b")
        assert run("survey") == 1 and "that task has none" in capsys.readouterr().err
