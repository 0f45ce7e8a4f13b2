"""Marking predictions against rows, which may accept several answers and have a type."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from logitbank.pipeline.data.rows import Row, answer_name, grouped
from logitbank.pipeline.metrics import balanced_accuracy, scores, token_f1


def scores_on(rows: Sequence[Row], predicted: Sequence[str]) -> dict[str, float]:
    names = list(map(answer_name, predicted))
    return scores(_truth(rows, names), names)


def measures_on(rows: Sequence[Row], predicted: Sequence[str]) -> dict[str, float]:
    """The scores, and those that only some papers give."""
    predicted = list(map(answer_name, predicted))
    overlaps = (
        max(token_f1(answer, guess) for answer in (row.answer, *row.also_accepted))
        for row, guess in zip(rows, predicted, strict=True)
    )
    # By each row's first answer, so that every method is measured on the same classes.
    pairs = zip(rows, predicted, strict=True)
    given = [row.answer if guess in row.also_accepted else guess for row, guess in pairs]
    balanced = balanced_accuracy([row.answer for row in rows], given)
    return scores_on(rows, predicted) | {"balanced_accuracy": balanced, "token_f1": fmean(overlaps)}


def marked(rows: Sequence[Row], predicted: Sequence[str]) -> dict[str, Any]:
    """The measures, over all the rows and for each type, with the predictions."""
    by_type = {}
    for kind, pairs in grouped(zip(rows, predicted, strict=True), lambda p: p[0].type).items():
        own, guesses = zip(*pairs, strict=True)
        if kind:
            by_type[kind] = {"rows": len(own), **measures_on(own, guesses)}
    whole = {"rows": len(rows), **measures_on(rows, predicted)}
    return {**whole, "by_type": by_type, "predictions": list(map(answer_name, predicted))}


def _truth(rows: Sequence[Row], predicted: Sequence[str]) -> list[str]:
    return [row.truth_for(guess) for row, guess in zip(rows, predicted, strict=True)]
