"""What the reports of both kinds of project say of how the tasks were split."""

import re
from collections.abc import Mapping

import pandas as pd

from logitbank.pipeline.data.splits.overlap import SplitRecord
from logitbank.pipeline.report.table import Table

# By task. Here a record's overlap also has what the task shares with the others.
Splits = Mapping[str, SplitRecord]


def splits_table(splits: Splits) -> Table:
    overlap = _overlap(splits)
    rows = [
        [task, re.sub("`(.*?)`", r"“\1”", split.how), overlap.get(task, "none found")]
        for task, split in splits.items()
    ]
    note = "Overlap is what a task's held-out rows share with another split, of any task."
    return Table("splits", "How each task was split", note, ["task", "split", "overlap"], rows)


def overlap_notices(splits: Splits) -> list[str]:
    found = [f"In {task}, {phrases}." for task, phrases in _overlap(splits).items()]
    return [" ".join(["Splits overlap, so scores may be too high.", *found])] if found else []


def with_overlap(scores: pd.DataFrame, splits: Splits) -> pd.DataFrame:
    """The scores, with a last column for each line's overlap if any task has some."""
    overlap = _overlap(splits)
    return scores.assign(overlap=scores.task.map(overlap)) if overlap else scores


def overlap_metric(splits: Splits) -> dict[str, float]:
    overlap = _overlap(splits)
    return {"tasks_with_overlap": len(overlap)} if overlap else {}


def _overlap(splits: Splits) -> dict[str, str]:
    return {task: "; ".join(split.overlap) for task, split in splits.items() if split.overlap}
