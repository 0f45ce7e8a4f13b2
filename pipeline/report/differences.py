"""Paired differences between methods, with intervals over seeds and videos, and their verdicts."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special

from logitbank.pipeline.methods import LmtPlusPlus
from logitbank.pipeline.report.results import Results
from logitbank.pipeline.report.table import Cell, Table

CONFIDENCE = 0.95
# With fewer, the interval rests on an assumption that they cannot test: that groups vary normally.
ENOUGH_GROUPS = 5
Codes = NDArray[np.intp]
HEADER = ["method", "against", "difference", "from", "to", "verdict"]


@dataclass(frozen=True)
class Difference:
    mean: float
    margin: float  # NaN with one seed or one frame, whose luck cannot be measured

    @property
    def is_clear(self) -> bool:
        return abs(self.mean) > self.margin


class Sample:
    """Test rows, given as their `task`, `group` and `frame`. A group is one across all tasks."""

    def __init__(self, rows: pd.DataFrame) -> None:
        self._tasks, names = pd.factorize(rows.task)
        frames, grouped = pd.factorize(rows.frame)[0], (rows.group != "").to_numpy()
        groups = np.where(grouped, len(rows) + pd.factorize(rows.group)[0], frames)
        sizes = [
            np.unique(groups[self._tasks == n], return_counts=True)[1] for n in range(len(names))
        ]
        counts = np.array([len(of_task) for of_task in sizes])
        # By task: its groups, and the number of equal ones that would give as steady a mean.
        self.groups = dict(zip(names, counts.tolist(), strict=True))
        self.effective = dict(zip(names, map(_effective, sizes), strict=True))
        # One group has no spread to measure, so only the choice of its frames is left to chance.
        self._units = [np.where(counts[self._tasks] > 1, groups, frames), frames]

    @property
    def small_tasks(self) -> list[str]:
        """The tasks that have too few test groups for a claim about other groups."""
        return [task for task, count in self.effective.items() if round(count) < ENOUGH_GROUPS]

    def difference(self, gains: NDArray[np.float64]) -> Difference:
        """The difference between two methods in their mean accuracy over the tasks.

        `gains` is rows × seeds: 1 where only the first method is right, and -1 where only the
        second is. A few groups can agree by luck, so the interval is never narrower than that
        over frames.
        """
        weights = 1 / np.bincount(self._tasks)[self._tasks] / len(self.groups)
        by_seed = weights @ gains
        margins = [self._margin(gains.mean(axis=1), by_seed, units) for units in self._units]
        return Difference(float(by_seed.mean()), float(np.max(margins)))

    def _margin(
        self, gains: NDArray[np.float64], by_seed: NDArray[np.float64], units: Codes
    ) -> float:
        """Half the width of the interval, over the seeds and these units.

        Their variances add, and their t quantiles are averaged. That is Cochran and Cox's rule:
        Welch's declares too many winners from three seeds.
        """
        if len(by_seed) < 2:
            return math.nan
        over_seeds = float(by_seed.var(ddof=1)) / len(by_seed)
        variances, degrees = [over_seeds], [len(by_seed) - 1.0]
        moves = np.zeros(units.max() + 1)
        for task in range(len(self.groups)):
            in_task = self._tasks == task
            present, places, sizes = np.unique(
                units[in_task], return_inverse=True, return_counts=True
            )
            if len(present) < 2:
                return math.nan
            move = _jackknife(gains[in_task], places, sizes) / len(self.groups)
            # Summed before they are squared, as a unit in several tasks moves them together.
            moves[present] += move
            variances.append(float(move @ move))
            degrees.append(max(1.0, _effective(sizes) - 1))
        if not sum(variances):
            return 0.0
        quantile = np.average(special.stdtrit(degrees, (1 + CONFIDENCE) / 2), weights=variances)
        return float(quantile * math.sqrt(over_seeds + moves @ moves))


def _jackknife(gains: NDArray[np.float64], units: Codes, sizes: Codes) -> NDArray[np.float64]:
    """How far leaving out each unit moves the mean, scaled so that the squares sum to its variance.

    The usual sandwich estimate is far too small where one unit has most of the rows.
    """
    moves = np.bincount(units, gains - gains.mean()) / (len(gains) - sizes)
    return moves * math.sqrt(1 - 1 / len(sizes))


def _effective(sizes: Codes) -> float:
    """Kish's effective number."""
    return float(sizes.sum() ** 2 / (sizes**2).sum())


class Comparison:
    """Any two methods on the last predictions, of which there must be some."""

    def __init__(self, results: Results) -> None:
        self._right = results.last_predictions.pivot(
            index=["task", "row", "group", "frame"], columns=["method", "seed"], values="right"
        ).astype(float)
        self.rows = rows = self._right.index.to_frame(index=False)
        # Where the groups are unknown, all the rows may be one video.
        rows["group"] = rows.group.mask(rows.task.isin(results.groups_unknown), rows.task)
        self.sample = Sample(rows)

    def between(self, first: str, second: str) -> Difference:
        return self.sample.difference((self._right[first] - self._right[second]).to_numpy())


def differences(results: Results) -> Iterator[Table]:
    if results.last_predictions.empty:
        return
    comparison = Comparison(results)
    rows, sample = comparison.rows, comparison.sample

    def compared(first: str, second: str) -> list[Cell]:
        found = comparison.between(first, second)
        interval = found.mean - found.margin, found.mean + found.margin
        outcome = verdict(results.display_name(first), results.display_name(second), found, sample)
        return [results.named(first), results.named(second), found.mean, *interval, outcome]

    names = results.in_table_order(results.methods)
    reference = LmtPlusPlus.name if LmtPlusPlus.name in names else names[0]
    note = " ".join(_caption(results, rows, sample))
    against = [compared(name, reference) for name in names if name != reference]
    title = f"Differences from {results.display_name(reference)}"
    yield Table("differences", title, note, HEADER, against)
    controlled = [
        (name, c) for name, others in results.controls.items() for c in others if c in names
    ]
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
