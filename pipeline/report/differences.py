"""The tables of differences between methods, and what their verdicts may claim."""

import itertools
import math
from collections.abc import Iterator

import pandas as pd

from logitbank.pipeline.methods import LmtPlusPlus
from logitbank.pipeline.report.intervals import CONFIDENCE, Difference, Sample
from logitbank.pipeline.report.results import Results
from logitbank.pipeline.report.table import Cell, Table

HEADER = ["method", "against", "difference", "from", "to", "verdict"]


def differences(results: Results) -> Iterator[Table]:
    last = results.last_predictions
    if last.empty:
        return
    last = last.assign(right=(last.answer == last.prediction).astype(float))
    right = last.pivot(
        index=["task", "row", "group", "frame"], columns=["method", "seed"], values="right"
    )
    rows = right.index.to_frame(index=False)
    # Where the groups are unknown, all the rows may be one video.
    rows["group"] = rows.group.mask(rows.task.isin(results.groups_unknown), rows.task)
    sample = Sample(rows)

    def compared(first: str, second: str) -> list[Cell]:
        found = sample.difference((right[first] - right[second]).to_numpy())
        interval = found.mean - found.margin, found.mean + found.margin
        return [first, second, found.mean, *interval, verdict(first, second, found, sample)]

    names = list(results.methods)
    reference = LmtPlusPlus.name if LmtPlusPlus.name in names else names[0]
    note = " ".join(_caption(results, rows, sample))
    against = [compared(name, reference) for name in names if name != reference]
    yield Table("differences", f"Differences from {reference}", note, HEADER, against)
    controlled = [(name, c) for name, own in results.controls.items() for c in own if c in names]
    gains = [compared(*pair) for pair in controlled]
    about = "Each taught method against a control, which has its settings but not its teachers."
    header = ["method", "control", "gain", *HEADER[3:]]
    yield Table("teacher-gain", "Did the teacher help?", f"{about} {note}", header, gains)
    pairs = [compared(*pair) for pair in itertools.combinations(names, 2)]
    yield Table("all-differences", "Differences between all pairs", note, HEADER, pairs)


def verdict(first: str, second: str, found: Difference, sample: Sample) -> str:
    if math.isnan(found.margin):
        return "too few seeds or frames"
    leader = first if found.mean > 0 else second
    if sample.small_tasks:
        outcome = f"{leader} is ahead" if found.is_clear else "no clear winner"
        return f"{outcome} (these videos only)"
    return f"{leader} is better" if found.is_clear else "no clear winner"


def _caption(results: Results, rows: pd.DataFrame, sample: Sample) -> Iterator[str]:
    yield (
        f"In final mean accuracy, paired by seed and test row. The {CONFIDENCE:.0%} interval is "
        "over seeds and test groups (videos or patients), for each pair by itself."
    )
    if sample.small_tasks:
        counts = "; ".join(_groups_of(task, results, sample) for task in sample.small_tasks)
        yield (
            "It holds for these videos only, as there are too few test groups to speak for "
            f"others: {counts}."
        )
    if 1 in sample.groups.values():
        yield "Within a task's only group, it is over that group's frames."
    if ungrouped := list(rows.task[rows.group == ""].unique()):
        yield f"In {', '.join(ungrouped)}, each image without a group counts as independent."
    yield results.predictions_notice


def _groups_of(task: str, results: Results, sample: Sample) -> str:
    count, effective = sample.groups[task], round(sample.effective[task])
    if task in results.groups_unknown:
        return f"those of {task} were not recorded, and count as 1"
    if effective < count:
        return f"{task} has {count}, so unequal that they count as {effective}"
    return f"{task} has {count}"
