"""The report of one study that was run in several orders of its tasks."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import pandas as pd

from logitbank.pipeline.report.continual_tables import set_up_tables
from logitbank.pipeline.report.report import Report, plain_report
from logitbank.pipeline.report.results import FLOOR, Results, continual_measures, is_below
from logitbank.pipeline.report.splits import splits_table
from logitbank.pipeline.report.table import Cell, MethodName, Spread, Table

NAMES = {"final": "final average", "incremental": "incremental average", "forgetting": "forgetting"}


def orders_report(studies: Sequence[Results]) -> Report:
    first = studies[0]
    summary = pd.concat(study.summary.assign(order=n) for n, study in enumerate(studies, 1))
    runs = summary.groupby(["method", "order", "seed"], sort=False)
    measures = pd.DataFrame(
        {
            run: continual_measures(scores.pivot(index="step", columns="task", values="accuracy"))
            for run, scores in runs
        }
    ).T.rename_axis(["method", "order", "seed"])
    tables = [_averages(studies, measures), _by_order(studies, measures)]
    listed = [[str(n), ", ".join(study.splits)] for n, study in enumerate(studies, 1)]
    orders = Table("orders", "The orders", "", ["order", "tasks"], listed)
    about = (orders, splits_table(first.splits), *set_up_tables(first))
    finals = measures.final.groupby("method").mean()
    metrics = {method: {"test_accuracy": round(finals[method], 4)} for method in first.methods}
    return plain_report(first, tables, about, summary, metrics)


def _methods(studies: Sequence[Results], measures: pd.DataFrame) -> list[MethodName]:
    """Each is marked as below the floor by its mean over all the studies."""
    first, floor = studies[0], fmean(s.floor_by_step("accuracy").iloc[-1] for s in studies)
    below = is_below(measures.final.groupby("method").mean(), floor)
    methods = first.in_table_order(first.methods)
    return [replace(first.named(method), is_below_floor=bool(below[method])) for method in methods]


def _averages(studies: Sequence[Results], measures: pd.DataFrame) -> Table:
    by_order = measures.groupby(["method", "order"]).mean()
    rows: list[list[Cell]] = [
        [method, *(Spread.of(by_order[name].loc[[method.key]]) for name in NAMES)]
        for method in _methods(studies, measures)
    ]
    floors = [study.floor_by_step("accuracy") for study in studies]
    incremental = sum(floor.mean() for floor in floors) / len(floors)
    rows.append([FLOOR, float(floors[0].iloc[-1]), float(incremental), float("nan")])
    title, header = f"Test accuracy over {len(studies)} orders of the tasks", list(NAMES.values())
    note = "Mean ± standard deviation over the orders, each of which is a mean over seeds."
    lowest = [NAMES["forgetting"]]
    return Table(
        "final", title, note, ["method", *header], rows, best=header, less_is_better=lowest
    )


def _by_order(studies: Sequence[Results], measures: pd.DataFrame) -> Table:
    numbers, finals = range(1, len(studies) + 1), measures.final.groupby(["method", "order"])
    rows: list[list[Cell]] = [
        [method, *(Spread.of(finals.get_group((method.key, n))) for n in numbers)]
        for method in _methods(studies, measures)
    ]
    header, note = [f"order {n}" for n in numbers], "Mean ± standard deviation over seeds."
    return Table(
        "by-order", "Final average in each order", note, ["method", *header], rows, best=header
    )
