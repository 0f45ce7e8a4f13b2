"""The report of a continual-learning project."""

import re
from pathlib import Path

import pandas as pd
import pytest
from projects import run_stages, set_params, step_of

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
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)', page))
    assert all(f"<h3>{name}</h3>" in page for name in METHODS) and "nan" not in re.sub(
        '"data:.*"', "", page
    )
    assert list(table("ablations-accuracy").index) == [
        *("ds-only", "di-only", "fixed-weights", "no-llm", "uniform-llm", "lmt++", "question only")
    ]
    assert set(table("all-differences").verdict) == {"too few seeds or frames"}
