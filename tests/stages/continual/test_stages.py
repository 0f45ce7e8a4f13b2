"""A project's stages, run in this process."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn.metrics
import zarr
from helpers import contents, edit_rows, flip_bit, noise_image, read_csv
from projects import rerun, run, run_stages, set_params, step_of

from logitbank.cache.files import remove
from logitbank.cache.store import Store
from logitbank.pipeline.students import factory
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.stages.project.params import load_yaml


def training_answers(*tasks):
    rows = [row for task in tasks for row in read_csv(Path("tasks", task, "qa.csv"))]
    return [row["answer"] for row in rows if row["split"] == "train"]


def test_evaluate_loads_each_student_once_for_all_tasks(project, monkeypatch):
    loads, load = [], factory.load_student
    monkeypatch.setattr(factory, "load_student", lambda one: loads.append(one.folder) or load(one))
    before = step_of(3).evaluation_file.read_bytes()
    assert run("evaluate", "--step", 3) == 0
    assert loads and len(loads) == len(set(loads))
    assert step_of(3).evaluation_file.read_bytes() == before


def test_the_summary_follows_from_the_predictions(project):
    summary = pd.read_csv("results/summary.csv")
    predictions = pd.read_csv("results/predictions.csv", dtype={"answer": str, "prediction": str})
    assert list(summary) == ["method", "seed", "step", "task", "accuracy", "macro_f1"]
    seen = [(m, s, t) for m in ("lmt++", "ft") for s in (1, 2, 3) for t in "abc"[:s]]
    assert list(zip(summary.method, summary.step, summary.task, strict=True)) == seen
    for row in summary.itertuples():
        rows = predictions.query(
            "method == @row.method and step == @row.step and task == @row.task"
        )
        listed = [r for r in read_csv(Path("tasks", row.task, "qa.csv")) if r["split"] == "test"]
        assert rows.answer.tolist() == [r["answer"] for r in listed]
        assert row.accuracy == pytest.approx((rows.answer == rows.prediction).mean())
        f1 = sklearn.metrics.f1_score(rows.answer, rows.prediction, average="macro")
        assert row.macro_f1 == pytest.approx(f1)
    final = summary.query("step == 3 and method == 'ft'").accuracy.mean()
    assert json.loads(Path("results/metrics.json").read_text())["ft"]["test_accuracy"] == round(
        final, 4
    )


def test_the_weights_follow_from_the_stores_and_all_counts_so_far(project):
    def accuracy(store):
        group = zarr.open_group(project.work / "step-3" / "train" / store)
        return np.mean(group["label"][:][group["logits"][:].argmax(1)] == training_answers("c"))

    past = np.mean([accuracy(f"past/lmt++/seed-0/step-{n}.zarr") for n in (1, 2)])
    llm, counts = accuracy("vlm/scores.zarr"), Counter(training_answers("a", "b", "c")).values()
    imbalance = max(counts) / min(counts)
    beta = 0.18 * past / (past + llm) + 0.02 / (1 + np.log(imbalance) / np.log(2000))
    table = pd.read_csv("results/weights.csv", index_col=["method", "seed", "step"])
    assert list(table) == ["alpha", "beta", "chi", "acc_past", "acc_llm", "imbalance"]
    assert table.loc["lmt++", 0, 3].tolist() == pytest.approx(
        [0.8, beta, 0.2 - beta, past, llm, imbalance]
    )
    assert table.loc["lmt++", 0, 1].tolist()[:3] == table.loc["ft", 0, 3].tolist()[:3] == [1, 0, 0]


def test_only_training_answers_so_far_are_known(project):
    edit_rows(Path("tasks/b"), lambda rows: [*rows, rows[-1] | {"answer": "only in test"}])
    run_stages()
    step = step_of(2)
    known = sorted(set(training_answers("a", "b")))
    assert (
        sorted(Checkpoint(step.model("lmt++", 0)).answers) == Store(step.vlm_store).labels == known
    )
    assert Store(step.past_stores / "lmt++/seed-0/step-1.zarr").labels == sorted(
        set(training_answers("a"))
    )


def test_methods_share_their_first_step(project):
    first = step_of(1)
    assert Checkpoint(first.model("ft", 0)).recipe == Checkpoint(first.model("lmt++", 0)).recipe


def test_shuffled_tasks_cost_nothing_and_change_no_score(project, capsys):
    before = Path("results/summary.csv").read_text()
    for task in "abc":
        edit_rows(Path("tasks", task), lambda rows: random.Random(0).sample(rows, len(rows)))
    assert rerun(capsys) == (0, [0, 0, 0])
    remove(Path("work"))
    remove(Path(".logitbank"))
    assert rerun(capsys)[1] == [2, 2, 2]
    assert Path("results/summary.csv").read_text() == before


@pytest.mark.parametrize(
    ("change", "trained"),
    [
        ({"distill": {"temperature": 4}}, [0, 1, 1]),
        ({"distill": {"transform": "negative"}}, [0, 1, 1]),
        ({"student": {"width": 8}}, [2, 2, 2]),
        ({"seeds": [0, 1]}, [2, 2, 2]),
        ({"methods": ["ft"]}, [0, 0, 0]),
    ],
)
def test_a_setting_trains_what_it_affects_and_reruns_no_vlm(
    project, capsys, monkeypatch, change, trained
):
    monkeypatch.setattr("logitbank.pipeline.teachers.vlm.VlmSpec.load", None)
    set_params(**change)
    assert rerun(capsys)[1] == trained


def test_a_task_has_its_own_rate_and_epochs(project, capsys):
    tasks = load_yaml(Path("params.yaml"))["tasks"]
    tasks[2].update(rate=1e-4, epochs=3)
    set_params(tasks=tasks)
    assert rerun(capsys) == (0, [0, 0, 2])
    assert len(Checkpoint(step_of(3).model("ft", 0)).about["losses"]) == 3


def test_a_spelling_costs_its_column(project, capsys):
    set_params(teacher={"spellings": {"Liver": "the_Liver"}})
    assert run("cache-llm", "--step", 2, "--json") == 0
    counts = json.loads(capsys.readouterr().out)
    assert counts["scored"] == counts["rows"]
    assert "the_Liver" in Store(step_of(2).vlm_store).labels
    assert run("weights", "--step", 2) == 0


def test_outputs_without_their_bank_cost_nothing(project, capsys):
    remove(Path(".logitbank"))
    assert rerun(capsys) == (0, [0, 0, 0])


def swap(source, target):
    remove(Path(target))
    (shutil.copytree if Path(source).is_dir() else shutil.copy)(source, target)


VLM, PAST = "work/step-3/train/vlm/scores.zarr", "work/step-3/train/past/lmt++/seed-0"
FEATURES = "work/step-3/train/features/features.h5"
WRONG_INPUTS = {
    "made for other answers": lambda: set_params(teacher={"spellings": {"bowel": "gut"}}),
    "made for other rows": lambda: swap(
        f"{PAST}/step-1.zarr".replace("3", "2"), f"{PAST}/step-1.zarr"
    ),
    "made for other images": lambda: swap(FEATURES.replace("3", "2"), FEATURES),
    "by another student": lambda: swap(f"{PAST}/step-1.zarr", f"{PAST}/step-2.zarr"),
    "another prompt": lambda: set_params(teacher={"prompt": "{question}"}),
    "weights.json is out of date": lambda: set_params(distill={"alpha": 0.5}),
    "other student settings": lambda: set_params(student={"width": 8}),
    "logits/c.0.0 does not match": lambda: flip_bit(Path(VLM, "logits/c.0.0")),
    "row/c.0 is missing": lambda: Path(PAST, "step-2.zarr/row/c.0").unlink(),
    "features.h5 does not match": lambda: flip_bit(Path(FEATURES)),
    "There is no store": lambda: remove(Path(VLM)),
}


@pytest.mark.parametrize("cause", WRONG_INPUTS)
def test_training_stops_at_a_wrong_input_and_overwrites_nothing(project, capsys, cause):
    before = contents(project.work / "step-3" / "models")
    WRONG_INPUTS[cause]()
    assert run("train-student", "--step", 3) == 1
    assert cause in capsys.readouterr().err
    assert contents(project.work / "step-3" / "models") == before


def test_users_text_stays_text(project):
    name = '=<script>alert("${x}")</script> [red]$a^$'
    tasks = load_yaml(Path("params.yaml"))["tasks"]
    tasks[0]["name"] = name
    set_params(tasks=tasks)
    assert run("report") == 0
    assert read_csv(Path("results/summary.csv"))[0]["task"] == f"'{name}"
    page = Path("results/report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page


def test_the_teachers_accuracy_is_by_answer_whatever_the_spelling(project):
    # A random model's favourite is the shortest text.
    spellings = {answer: f"quite surely {answer}" for answer in training_answers("a", "b")}
    set_params(teacher={"spellings": spellings | {"liver": "x"}})
    assert run("cache-llm", "--step", 2) == 0 and run("weights", "--step", 2) == 0
    step = step_of(2)
    assert 0 < Store(step.vlm_store).accuracy == pytest.approx(step.weights("lmt++", 0)["acc_llm"])


def test_a_stage_by_hand_notices_an_edited_task_or_another_teacher(project, model_folder, capsys):
    noise_image(Path("tasks/b/images/train-000.png"), 0)
    assert run("cache-llm", "--step", 2) == run("cache-features", "--step", 2) == 1
    assert capsys.readouterr().err.count("Run `logitbank prepare --step 2`") == 2
    set_params(teacher={"model": str(model_folder("llava"))})
    assert (
        run("train-student", "--step", 3) == 1 and "cache-llm --step 3" in capsys.readouterr().err
    )


def test_a_project_without_test_rows_runs_and_says_so(project, capsys):
    for task in "abc":
        edit_rows(Path("tasks", task), lambda rows: [r for r in rows if r["split"] != "test"])
    run_stages()
    assert "No task has test rows" in capsys.readouterr().out
    assert read_csv(Path("results/summary.csv")) == [] and read_csv(Path("results/validation.csv"))
