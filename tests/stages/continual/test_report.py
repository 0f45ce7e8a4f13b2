"""The report of a continual-learning project."""

import re
from pathlib import Path

import pandas as pd
import pytest
from helpers import edit_rows, noise_image, write_csv
from projects import run, run_stages, set_params, start_project, step_of

from logitbank.cache.store import Store
from logitbank.pipeline.methods import METHODS


def table(name):
    return pd.read_csv(f"results/tables/{name}.csv", index_col=0)


def test_the_tables_follow_from_the_result_files(project):
    set_params(seeds=[0, 1])
    run_stages()
    summary = pd.read_csv("results/summary.csv").query("method == 'ft'")
    by_seed = summary.query("step == 3").groupby("seed").accuracy.mean()
    final = table("final")
    assert final.loc["ft", ["mean", "mean sd"]].tolist() == pytest.approx(
        [by_seed.mean(), by_seed.std()]
    )
    assert final.loc["ft", "keeps from old tasks"] == "nothing"
    step_2 = summary.query("step == 2 and task == 'a'")
    assert table("methods-macro_f1").loc["ft", "step 2: a"] == pytest.approx(step_2.macro_f1.mean())
    assert table("matrix-ft").loc["step 2", "a"] == pytest.approx(step_2.accuracy.mean())
    difference = final["mean"]["ft"] - final["mean"]["lmt++"]
    assert table("differences").difference["ft"] == pytest.approx(difference)
    never_seen = table("recall").filter(regex=r"never seen.*\)$")
    assert not never_seen.empty and (never_seen == 0).all(axis=None)

    teacher, store = table("teacher").loc[2], Store(step_of(2).vlm_store)
    weights = pd.read_csv("results/weights.csv").query("method == 'lmt++' and step == 2")
    assert teacher.accuracy == pytest.approx(weights.acc_llm.iloc[0])
    assert (teacher.cells, teacher["epochs served"]) == (len(store.keys) * len(store.labels), 4)


def test_the_page_is_whole_and_loads_nothing(every_method):
    page = Path("results/report.html").read_text()
    sources = re.findall(r'(?:src|href)="([^"]*)', page)
    assert all(source.startswith(("data:", "#")) for source in sources)
    assert all(f"<h3>{name}</h3>" in page for name in METHODS) and "nan" not in re.sub(
        '"data:.*"', "", page
    )
    assert list(table("ablations-accuracy").index) == [
        *("ds-only", "di-only", "fixed-weights", "no-llm", "uniform-llm", "lmt++", "question only")
    ]
    assert set(table("all-differences").verdict) == {"too few seeds or frames"}


def test_the_report_can_be_handed_on(project, tmp_path_factory, rendered_figures):
    assert run("report") == 0
    page = Path("results/report.html").read_text()
    assert str(tmp_path_factory.getbasetemp()) not in page
    set_up = table("set-up").value
    assert "model: idefics3" in set_up["teacher"] and "encoder: resnet" in set_up["features"]
    assert "CPU" in set_up["trained on"] and "torch" in set_up["software"]
    sizes = table("sizes").loc["a"].set_index("split")
    assert sizes.images.to_dict() == {"train": 4, "val": 1, "test": 2}
    for name in ("accuracy", "weights", "epochs"):
        pdf = Path(f"results/figures/{name}.pdf").read_bytes()
        assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf
        assert "<svg" in Path(f"results/figures/{name}.svg").read_text()


def test_each_prediction_has_its_row_and_its_probabilities(project):
    edit_rows(Path("tasks/a"), lambda rows: [r | {"qid": f"q{n}"} for n, r in enumerate(rows)])
    set_params(train={"epochs": 8})  # so that some predictions are right
    run_stages()
    lines = pd.read_csv("results/predictions.csv").query("task == 'a'")
    rows = pd.read_csv("tasks/a/qa.csv").set_index("qid")
    assert rows.question[lines.row_id].tolist() == lines.question.tolist()
    is_right = lines.answer == lines.prediction
    assert is_right.any() and (lines.probability == lines.answer_probability)[is_right].all()
    assert (lines.probability > lines.answer_probability)[~is_right].all()


def test_the_floor_is_not_told_the_task(model_folder):
    """Both tasks ask one question, and have answers of their own."""
    for name, answers in {"a": "xxxy", "b": "vvww"}.items():
        labels = [*((answer, "train") for answer in answers), (answers[0], "test")]
        for n in range(len(labels)):
            noise_image(Path(name, f"{'klmno'[n]}.png"), [ord(name), n])
        rows = [
            {"image": f"{image}.png", "question": "Which?", "answer": answer, "split": split}
            for image, (answer, split) in zip("klmno", labels, strict=True)
        ]
        write_csv(Path(name, "qa.csv"), rows)
    start_project(Path(), ["a", "b"], model_folder)
    set_params(methods=["ft"])
    run_stages()
    assert table("final").loc["question only", ["a", "b"]].tolist() == [1, 0]
    assert table("continual").loc["ft", "forward transfer"] == 0
