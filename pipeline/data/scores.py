"""Scoring predictions against rows, and the floor: a guess that never sees the image."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from statistics import fmean
from typing import Any, Self

from logitbank.pipeline.data.rows import Row, answer_name, grouped

ARTICLES = {"a", "an", "the"}
# The type of a question that asks whether a frame has one of its several labels, and its answers.
LABEL, YES, NO = "label", "yes", "no"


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
    """The F1 of two answers' words, as in SQuAD: without punctuation and without articles."""
    ours, theirs = (Counter(_words(text)) for text in (guess, true))
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def average_precision(present: Sequence[bool], scores: Sequence[float]) -> float:
    """The mean precision at the rows where a label is present. Rows that tie share a threshold."""
    ranked = sorted(zip(scores, present, strict=True), reverse=True)
    seen, hits, total = 0, 0, 0.0
    for _, tied in groupby(ranked, itemgetter(0)):
        found = [is_present for _, is_present in tied]
        seen, hits = seen + len(found), hits + sum(found)
        total += sum(found) * hits / seen
    return total / hits if hits else math.nan


def is_label(row: Row) -> bool:
    return row.type == LABEL and row.answer in (YES, NO)


def label_scores(rows: Sequence[Row], of_yes: Sequence[float]) -> dict[str, float]:
    """The mean average precision, from each row's probability of yes. Empty without labels.

    A label that none of the frames has is left out.
    """
    labelled = (pair for pair in zip(rows, of_yes, strict=True) if is_label(pair[0]))
    precisions = [
        average_precision([row.answer == YES for row, _ in pairs], [score for _, score in pairs])
        for pairs in grouped(labelled, lambda pair: pair[0].question).values()
    ]
    known = [precision for precision in precisions if not math.isnan(precision)]
    return {"mean_ap": fmean(known)} if known else {}


def _hits(truth: Sequence[str], predicted: Sequence[str]) -> Counter[str]:
    return Counter(true for true, guess in zip(truth, predicted, strict=True) if true == guess)


def _words(text: str) -> list[str]:
    words = re.sub(r"[^\w\s]", "", text.lower()).split()
    return [word for word in words if word not in ARTICLES] or words or [text]


def scores_on(rows: Sequence[Row], predicted: Sequence[str]) -> dict[str, float]:
    """Accuracy and macro F1. A prediction is right if its row accepts it."""
    names = list(map(answer_name, predicted))
    truth = [row.truth_for(name) for row, name in zip(rows, names, strict=True)]
    return {"accuracy": accuracy(truth, names), "macro_f1": macro_f1(truth, names)}


def measures_on(rows: Sequence[Row], predicted: Sequence[str]) -> dict[str, float]:
    """Accuracy and macro F1, with balanced accuracy and token F1, which some papers give."""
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
        of_type, guesses = zip(*pairs, strict=True)
        if kind:
            by_type[kind] = {"rows": len(of_type), **measures_on(of_type, guesses)}
    whole = {"rows": len(rows), **measures_on(rows, predicted)}
    return {**whole, "by_type": by_type, "predictions": list(map(answer_name, predicted))}


@dataclass
class Floor:
    """A guesser of each question's commonest training answer, or else the commonest of all."""

    answers: Counter[str] = field(default_factory=Counter)
    by_question: dict[str, Counter[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, training: Sequence[Row]) -> Self:
        asked = grouped(training, lambda row: row.question)
        by_question = {text: Counter(row.answer for row in rows) for text, rows in asked.items()}
        return cls(Counter(row.answer for row in training), by_question)

    @classmethod
    def pooled(cls, floors: Iterable["Floor"]) -> Self:
        """The floor that the training rows of all these floors would give."""
        pooled = cls()
        for floor in floors:
            pooled.answers.update(floor.answers)
            for question, counts in floor.by_question.items():
                pooled.by_question.setdefault(question, Counter()).update(counts)
        return pooled

    def guesses(self, rows: Sequence[Row], among: Collection[str] | None = None) -> list[str]:
        """A guess for each row, which with `among` is one of those answers or else empty."""
        otherwise = _commonest(self.answers, among)
        asked = {row.question for row in rows}
        best = {text: _commonest(self.by_question.get(text, {}), among) for text in asked}
        return [best[row.question] or otherwise for row in rows]

    def scores(self, rows: Sequence[Row]) -> dict[str, Any] | None:
        predicted = self.guesses(rows)
        return {**scores_on(rows, predicted), "predictions": predicted} if rows else None


def _commonest(counts: Mapping[str, int], among: Collection[str] | None) -> str:
    allowed = [answer for answer in counts if among is None or answer in among]
    return min(allowed, key=lambda answer: (-counts[answer], answer), default="")
