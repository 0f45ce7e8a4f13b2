"""The measures of continual learning."""

import math

import pandas as pd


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
