"""The measures of continual learning, and paired differences between methods."""

import math
from dataclasses import dataclass

import pandas as pd
from scipy import stats

CONFIDENCE = 0.95


def continual_measures(matrix: pd.DataFrame) -> dict[str, float]:
    """From one run's steps × tasks. A cell is empty before its task, or after it was retired."""
    averages, last = matrix.mean(axis=1), matrix.iloc[-1]
    earlier = matrix.iloc[:-1]
    when_learnt = earlier.bfill().iloc[0] if len(earlier) else last * math.nan
    return {
        "final": float(averages.iloc[-1]),
        "incremental": float(averages.mean()),
        "forgetting": float((earlier.max() - last).mean()),
        "backward": float((last - when_learnt).mean()),
    }


@dataclass(frozen=True)
class Difference:
    mean: float
    margin: float  # NaN with one seed, whose luck cannot be measured

    @property
    def is_clear(self) -> bool:
        return abs(self.mean) > self.margin


def paired_difference(gains: pd.DataFrame) -> Difference:
    """Of the mean over tasks of accuracy, with an interval over both seeds and test frames.

    `gains` is test rows × seeds, indexed by task and frame: 1 where only the first method is
    right, and -1 where only the second is. The rows of a frame are not independent, so the frame
    is the unit. The variances add, and their t quantiles are averaged as Cochran and Cox do:
    Welch's rule declares too many winners from three seeds.
    """
    by_seed = gains.groupby("task").mean().mean()
    parts = [(float(by_seed.var()) / len(by_seed), len(by_seed) - 1)]
    tasks = gains.mean(axis=1).groupby("task")
    for _, rows in tasks:
        residuals = (rows - rows.mean()).groupby("frame").sum() / len(rows) / len(tasks)
        frames = len(residuals)
        spread = float((residuals**2).sum()) * frames / (frames - 1) if frames > 1 else math.nan
        parts.append((spread, frames - 1))
    variance = sum(part for part, _ in parts)
    if not variance > 0:
        return Difference(float(by_seed.mean()), variance)
    quantile = sum(part * stats.t.ppf((1 + CONFIDENCE) / 2, degrees) for part, degrees in parts)
    margin = quantile / math.sqrt(variance)
    return Difference(float(by_seed.mean()), float(margin))
