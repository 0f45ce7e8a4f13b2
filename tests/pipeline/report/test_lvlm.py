"""What the report of an LVLM project must say beside its numbers."""

import json
from dataclasses import asdict

from helpers import WARNING, assert_every_table_says, read_csv

from logitbank.cache.files import read_json
from logitbank.pipeline.data.splits.overlap import SplitRecord
from logitbank.pipeline.report import lvlm


def lvlm_evaluation(tasks, overlap=()):
    records = [
        {
            "model": "lora",
            "task": task,
            "split": split,
            "design": "aligned",
            "boxes": [],
            "said": [],
        }
        | {"accuracy": score, "macro_f1": score / 2, "miou": None}
        for task, split, score in tasks
    ]
    splits = {task: SplitRecord("By hand.", list(overlap)) for task, _, _ in tasks}
    costs = {"lora": {"parameters": 1, "seconds": 1}}
    scores = {"replies": records, "boxes": records, "verdicts": [], "judge": None, "costs": costs}
    return lvlm.Evaluation.from_json(scores | {"synthetic": False, "splits": splits})


def test_lvlm_metrics_name_their_task_beside_an_outside_set():
    own = [("a", "val", 0.2), ("a", "test", 0.4)]
    validation = {"val_accuracy": 0.2, "val_macro_f1": 0.1}
    assert lvlm_evaluation(own).metrics() == {
        "lora-aligned": validation | {"test_accuracy": 0.4, "test_macro_f1": 0.2}
    }
    assert lvlm_evaluation([*own, ("b", "test", 0.8)]).metrics()["lora-aligned"] == validation | {
        **{"test_accuracy_on_a": 0.4, "test_accuracy_on_b": 0.8},
        **{"test_macro_f1_on_a": 0.2, "test_macro_f1_on_b": 0.4},
    }
    assert lvlm_evaluation(own[1:]).metrics_notices and not lvlm_evaluation(own).metrics_notices


def test_every_lvlm_table_states_an_overlap(tmp_path):
    found = lvlm_evaluation([("a", "test", 0.4)], ["2 test images are also in train"])
    lvlm.lvlm_report(found, {"a": []}).write(tmp_path)
    assert_every_table_says(tmp_path, f"{WARNING} In a, 2 test images are also in train.")
    assert read_csv(tmp_path / "lvlm.csv")[0]["overlap"] == "2 test images are also in train"
    assert read_json(tmp_path / "metrics.json")["lora-aligned"]["tasks_with_overlap"] == 1


def test_an_lvlm_evaluation_without_splits_still_reads():
    saved = asdict(lvlm_evaluation([("a", "test", 0.4)]))
    del saved["splits"]
    assert lvlm.Evaluation.from_json(json.loads(json.dumps(saved))).splits == {"a": SplitRecord()}
