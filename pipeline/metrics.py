"""Scores of predictions. An answer that the student never met counts as wrong."""

import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

ARTICLES = {"a", "an", "the"}


def scores(truth: Sequence[str], predicted: Sequence[str]) -> dict[str, float]:
    return {"accuracy": accuracy(truth, predicted), "macro_f1": macro_f1(truth, predicted)}


def accuracy(truth: Sequence[str], predicted: Sequence[str]) -> float:
    return fmean(true == guess for true, guess in zip(truth, predicted, strict=True))


def macro_f1(truth: Sequence[str], predicted: Sequence[str]) -> float:
    """The mean F1 of the answers that occur in the truth or in the predictions."""
    hits = _hits(truth, predicted)
    mentions = Counter(truth) + Counter(predicted)
    return fmean(2 * hits[answer] / count for answer, count in mentions.items())


def balanced_accuracy(truth: Sequence[str], predicted: Sequence[str]) -> float:
    """The mean recall of the true answers, so that a rare one counts as much as a common one."""
    hits = _hits(truth, predicted)
    return fmean(hits[answer] / count for answer, count in Counter(truth).items())


def token_f1(true: str, guess: str) -> float:
    """Of their words, as in SQuAD: without punctuation, and without articles."""
    ours, theirs = (Counter(_words(text)) for text in (guess, true))
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def _hits(truth: Sequence[str], predicted: Sequence[str]) -> Counter[str]:
    return Counter(true for true, guess in zip(truth, predicted, strict=True) if true == guess)


def _words(text: str) -> list[str]:
    words = re.sub(r"[^\w\s]", "", text.lower()).split()
    return [word for word in words if word not in ARTICLES] or words or [text]
