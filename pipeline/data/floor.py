"""The question-only floor: a guess that never sees the image, and is not told a row's task."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from logitbank.pipeline.data.marking import scores_on
from logitbank.pipeline.data.rows import Row, grouped


@dataclass
class Floor:
    """It gives each question its commonest training answer, and a new one the commonest of all."""

    answers: Counter[str] = field(default_factory=Counter)
    by_question: dict[str, Counter[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, training: Sequence[Row]) -> Self:
        asked = grouped(training, lambda row: row.question)
        by_question = {text: Counter(row.answer for row in rows) for text, rows in asked.items()}
        return cls(Counter(row.answer for row in training), by_question)

    @classmethod
    def pooled(cls, floors: Iterable["Floor"]) -> Self:
        """As if it had been given the training rows of all of them."""
        pooled = cls()
        for floor in floors:
            pooled.answers.update(floor.answers)
            for question, counts in floor.by_question.items():
                pooled.by_question.setdefault(question, Counter()).update(counts)
        return pooled

    def guesses(self, rows: Sequence[Row], among: Collection[str] | None = None) -> list[str]:
        """With `among`, it may give only those answers, and gives none where none will do."""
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
