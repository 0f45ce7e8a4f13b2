"""The report of one study that was cross-validated over its videos or patients."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import pandas as pd

from logitbank.pipeline.report.continual_tables import set_up_tables
from logitbank.pipeline.report.differences import differences
from logitbank.pipeline.report.report import Report, plain_report
from logitbank.pipeline.report.results import EVERY_SCORE, FLOOR, OVER_SEEDS, Results
from logitbank.pipeline.report.splits import splits_table
from logitbank.pipeline.report.table import Cell, Spread, Table


def folds_report(folds: Sequence[Results]) -> Report:
    """The report of a cross-validation. Each row is scored by the fold that held it out."""
    pooled = _pooled(folds)
    tables = [_final(pooled, len(folds)), *differences(pooled), _by_fold(pooled, folds)]
    about = [splits_table(pooled.splits), *(t for t in set_up_tables(pooled) if t.name != "sizes")]
    summary = pd.concat(fold.summary.assign(fold=n) for n, fold in enumerate(folds, 1))
    means = pooled.final("accuracy").groupby("method").mean()
    metrics = {method: {"accuracy": round(means[method], 4)} for method in pooled.methods}
    return plain_report(pooled, tables, about, summary, metrics)


def _pooled(folds: Sequence[Results]) -> Results:
    """The first fold's results, with the accuracies, predictions and overlap of all the folds."""

    def over_all_rows(measures: Iterable[pd.DataFrame]) -> pd.DataFrame:
        lines = pd.concat(measures)
        keys = [name for name in lines.columns if name not in ("rows", *EVERY_SCORE)]
        right = lines.assign(accuracy=lines.accuracy * lines.rows)
        sums = right.groupby(keys, sort=False, as_index=False)[["rows", "accuracy"]].sum()
        return sums.assign(accuracy=sums.accuracy / sums.rows).reindex(columns=lines.columns)

    return replace(
        folds[0],
        measures=over_all_rows(fold.measures for fold in folds),
        floor_measures=over_all_rows(fold.floor_measures for fold in folds),
        predictions=pd.concat(fold.last_predictions for fold in folds),
        splits={
            task: replace(split, overlap=sorted({o for f in folds for o in f.splits[task].overlap}))
            for task, split in folds[0].splits.items()
        },
    )


def _final(pooled: Results, folds: int) -> Table:
    last, floors = pooled.after_last_task["test"], pooled.floors(pooled.last_step).accuracy
    rows: list[list[Cell]] = []
    for method in pooled.in_table_order(pooled.methods):
        seeds = last[last.method == method].pivot(index="seed", columns="task", values="accuracy")
        by_task = [Spread.of(seeds[task]) for task in pooled.splits]
        rows.append([pooled.named(method), *by_task, Spread.of(seeds.mean(axis=1))])
    rows.append([FLOOR, *(float(floors[task]) for task in pooled.splits), float(floors.mean())])
    header, title = [*pooled.splits, "mean"], f"Accuracy after the last step, over {folds} folds"
    note = (
        f"Over all of a task's rows, each scored when its group was held out. {OVER_SEEDS} "
        "It is not comparable with figures on the given test rows."
    )
    return Table("final", title, note, ["method", *header], rows, best=header)


def _by_fold(pooled: Results, folds: Sequence[Results]) -> Table:
    rows: list[list[Cell]] = [
        [pooled.named(method), *(Spread.of(fold.final("accuracy").loc[[method]]) for fold in folds)]
        for method in pooled.in_table_order(pooled.methods)
    ]
    header, title = [f"fold {n}" for n in range(1, len(folds) + 1)], "Final average in each fold"
    return Table("by-fold", title, OVER_SEEDS, ["method", *header], rows, best=header)
