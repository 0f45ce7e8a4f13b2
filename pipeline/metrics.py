"""Scores of predictions. An answer that the student never met counts as wrong."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean


def scores(truth: Sequence[str], predicted: Sequence[str]) -> dict[str, float]:
    return {"accuracy": accuracy(truth, predicted), "macro_f1": macro_f1(truth, predicted)}


def accuracy(truth: Sequence[str], predicted: Sequence[str]) -> float:
    return fmean(true == guess for true, guess in zip(truth, predicted, strict=True))


def macro_f1(truth: Sequence[str], predicted: Sequence[str]) -> float:
    """The mean F1 of the answers that occur in the truth or in the predictions."""
    hits = Counter(true for true, guess in zip(truth, predicted, strict=True) if true == guess)
    mentions = Counter(truth) + Counter(predicted)
    return fmean(2 * hits[answer] / count for answer, count in mentions.items())
