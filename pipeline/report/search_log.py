"""The log of the settings that `search` has tried, and its table in the report."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.report.table import Table

# The columns of results/search.csv, with their types.
TRIALS = {
    "method": str,
    "search": int,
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
        trials = pd.read_csv(file, dtype=dict(TRIALS), usecols=list(TRIALS), keep_default_na=False)
        return trials[list(TRIALS)]
    except ValueError as error:
        raise LogitbankError(
            f"{file} is not as `search` wrote it ({error}). Restore it, or move it away."
        ) from None


def trials_table(trials: pd.DataFrame, display_name: Callable[[str], str] = str) -> Table:
    note = (
        "Mean validation accuracy over the tasks: after the last step, which is what chooses, and "
        "straight after each task was learnt. Trials compete within one search, and params.yaml "
        "may have changed since."
    )
    shown = trials.assign(
        method=[" and ".join(map(display_name, names.split(", "))) for names in trials.method],
        best=["best" if is_best else "" for is_best in trials.best],
    )
    header = [name.replace("_", " ") for name in TRIALS]
    rows = list(shown.itertuples(index=False, name=None))
    return Table("search", "The search for settings", note, header, rows)
