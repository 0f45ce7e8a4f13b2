"""The tables of runs outside DVC: the trials of `search`, and a study's cross-validation."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.report.continual_tables import set_up_tables
from logitbank.pipeline.report.differences import differences
from logitbank.pipeline.report.report import Report
from logitbank.pipeline.report.results import FLOOR, Results
from logitbank.pipeline.report.splits import splits_table, with_overlap
from logitbank.pipeline.report.table import Cell, Spread, Table, with_notices

# The columns of results/search.csv, with their types.
TRIALS = {
    "search": int,
    "method": str,
    "settings": str,
    "seeds": str,
    "final": float,
    "when_learnt": float,
    "best": bool,
}


def read_trials(file: Path) -> pd.DataFrame:
    """Every trial that `search` has logged. There are none if there is no file."""
    if not file.exists():
        return pd.DataFrame(columns=list(TRIALS))
    try:
        return pd.read_csv(file, dtype=dict(TRIALS), usecols=list(TRIALS), keep_default_na=False)
    except ValueError as error:
        raise LogitbankError(
            f"{file} is not as `search` wrote it ({error}). Restore it, or move it away."
        ) from None


def trials_table(trials: pd.DataFrame) -> Table:
    note = (
        "Mean validation accuracy over the tasks: after the last step, which is what chooses, and "
        "straight after each task was learnt. Trials compete within one search, and params.yaml "
        "may have changed since."
    )
    header = ["method", "search", "settings", "seeds", "final", "when learnt", "best"]
    rows: list[list[Cell]] = [
        [t["method"], t["search"], t["settings"], t["seeds"], t["final"], t["when_learnt"], mark]
        for t in trials.to_dict("records")
        for mark in ["best" if t["best"] else ""]
    ]
    return Table("search", "The search for settings", note, header, rows)


def folds_report(folds: Sequence[Results]) -> Report:
    """The report of a cross-validation. Each row is scored by the fold that held it out."""
    splits = {
        task: replace(split, overlap=sorted({o for f in folds for o in f.splits[task].overlap}))
        for task, split in folds[0].splits.items()
    }
    predictions = pd.concat(fold.last_predictions for fold in folds)
    # Of this, only the predictions cover every fold.
    pooled = replace(folds[0], predictions=predictions, splits=splits)
    right = predictions.assign(right=predictions.answer == predictions.prediction)
    by_task = right.pivot_table("right", ["method", "seed"], "task", sort=False).astype(float)
    floors = predictions.groupby("task", sort=False).floor_is_right.mean()
    rows: list[list[Cell]] = []
    for method in pooled.methods:
        seeds = by_task.loc[[method]]
        rows.append(
            [method, *(Spread.of(seeds[task]) for task in splits), Spread.of(seeds.mean(axis=1))]
        )
    rows.append([FLOOR, *(float(floors[task]) for task in splits), float(floors.mean())])
    header, title = [*splits, "mean"], f"Accuracy after the last step, over {len(folds)} folds"
    note = (
        "Over all of a task's rows, each scored when its group was held out. Mean ± standard "
        "deviation over seeds. It is not comparable with figures on the given test rows."
    )
    final = Table("final", title, note, ["method", *header], rows, best=header)
    tables = with_notices([final, *differences(pooled), _by_fold(folds)], pooled.notices)
    summary = pd.concat(fold.summary.assign(fold=n) for n, fold in enumerate(folds, 1))
    means = by_task.mean(axis=1).groupby("method").mean()
    return Report(
        tables=tables
        | {t.name: t for t in (splits_table(splits), *set_up_tables(pooled)) if t.name != "sizes"},
        frames={"summary": with_overlap(summary, splits)},
        metrics={method: {"accuracy": round(means[method], 4)} for method in pooled.methods},
        splits=splits,
        synthetic=pooled.synthetic,
        notices=pooled.notices,
        metrics_notices=(),
        template="orders.html.jinja",
        page_values={},
    )


def _by_fold(folds: Sequence[Results]) -> Table:
    rows: list[list[Cell]] = [
        [method, *(Spread.of(fold.final("accuracy").loc[[method]]) for fold in folds)]
        for method in folds[0].methods
    ]
    header = [f"fold {n}" for n in range(1, len(folds) + 1)]
    title, note = "Final average in each fold", "Mean ± standard deviation over seeds."
    return Table("by-fold", title, note, ["method", *header], rows, best=header)
