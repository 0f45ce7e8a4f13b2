"""How far a student's probabilities can be trusted, and how often it abstains."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from logitbank.pipeline.report.results import OVER_SEEDS, Results
from logitbank.pipeline.report.table import Cell, Spread, Table

BINS = 15  # of equal width, as in Guo et al. (2017)


def reliability(lines: pd.DataFrame) -> pd.DataFrame:
    """The mean `probability`, the `accuracy` and the `rows` of each bin that has predictions."""
    bins = np.ceil(lines.probability * BINS)
    return lines.groupby(bins).agg(
        probability=("probability", "mean"), accuracy=("right", "mean"), rows=("right", "size")
    )


def calibration_error(lines: pd.DataFrame) -> float:
    """The expected calibration error (ECE)."""
    bins = reliability(lines)
    return float(np.average((bins.probability - bins.accuracy).abs(), weights=bins.rows))


def accuracy_by_share(lines: pd.DataFrame) -> pd.DataFrame:
    """The `share` of all rows that each threshold on the probability answers, and their `accuracy`.

    A row that the student abstains on is never answered.
    """
    at_each = lines[lines.abstained != 1].groupby("probability").right.agg(["sum", "size"])
    above = at_each.iloc[::-1].cumsum()
    shares = {"share": above["size"] / len(lines), "accuracy": above["sum"] / above["size"]}
    return pd.DataFrame(shares)


def with_probabilities(results: Results) -> pd.DataFrame:
    """The last predictions, without those that an early release kept with no probability."""
    return results.last_predictions.dropna(subset="probability")


def calibration_table(results: Results) -> Table:
    header, rows = _by_task(results, with_probabilities(results), calibration_error)
    note = (
        "The expected calibration error (ECE) is the mean gap between the predictions' probability "
        f"and their accuracy, in {BINS} bins. It comes out higher on few rows. "
        f"{OVER_SEEDS} {results.predictions_notice}"
    )
    title, scores = "Calibration error on test rows", header[1:]
    return Table("calibration", title, note, header, rows, best=scores, less_is_better=scores)


def abstention_table(results: Results) -> Table:
    known = results.last_predictions.dropna(subset="abstained")
    header, rows = _by_task(results, known, lambda lines: float(lines.abstained.mean()))
    note = (
        "The accuracies in the other tables count these rows too, by their likeliest answer. "
        f"{OVER_SEEDS} {results.predictions_notice}"
    )
    return Table("abstained", "Share of test rows abstained on", note, header, rows)


def _by_task(
    results: Results, lines: pd.DataFrame, measure: Callable[[pd.DataFrame], float]
) -> tuple[list[str], list[list[Cell]]]:
    """A table's header, and each method's measure on each task and on all their rows."""
    tasks, rows = list(lines.task.unique()), list[list[Cell]]()
    for method in results.in_table_order(results.methods):
        if seeds := [run for _, run in lines[lines.method == method].groupby("seed")]:
            each = [Spread.of(measure(run[run.task == task]) for run in seeds) for task in tasks]
            rows.append([results.named(method), *each, Spread.of(map(measure, seeds))])
    return ["method", *tasks, "all rows"], rows
