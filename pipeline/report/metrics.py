"""metrics.json, by which experiments are compared. A metric's name says which tasks it covers."""

from collections.abc import Collection

import pandas as pd

Metrics = dict[str, float]


def task_metrics(split: str, by_task: pd.DataFrame, tasks: Collection[str]) -> Metrics:
    """From tasks × scores: the means if all of `tasks` are there, or else each task's own."""
    if set(by_task.index) != set(tasks):
        return separate_metrics(split, by_task)
    return _rounded({f"{split}_{name}": by_task[name].mean(skipna=False) for name in by_task})


def separate_metrics(split: str, by_task: pd.DataFrame) -> Metrics:
    return _rounded(
        {
            f"{split}_{name}_on_{task}": value
            for name in by_task
            for task, value in by_task[name].items()
        }
    )


def _rounded(metrics: Metrics) -> Metrics:
    return {name: round(float(value), 4) for name, value in metrics.items() if pd.notna(value)}
