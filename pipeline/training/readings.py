"""How a teacher's scores become logits. A reading is fitted once, and applies to any rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np

from logitbank.cache.matrix import Matrix, blocks, changed, reader
from logitbank.cache.values import Mask, Positions, Values, inverse, row_blocks
from logitbank.pipeline.data.candidates import FEWEST_FRAMES, Candidates
from logitbank.pipeline.data.rows import Row, grouped
from logitbank.pipeline.settings import DistillSettings
from logitbank.pipeline.training.calibration import fitted_temperature

# How far a ruled-out answer lies below the worst candidate, in nats, once δ has softened both.
# It is finite, so that logits can still be subtracted, averaged and drawn.
RULED_OUT_GAP = 15.0


@dataclass(frozen=True)
class Reading:
    """The transform, then the temperature, then the choice of candidates."""

    answers: Sequence[str]
    settings: DistillSettings
    tokens: Values | None  # in each answer. None if the scores are logits, and not V
    # Each answer's score over the training rows, for a transform that centres it.
    mean: Values = field(default_factory=lambda: np.zeros((), np.float32))
    question_means: Mapping[str, Values] = field(default_factory=dict)
    candidates: Candidates | None = None
    temperature: float = 1.0

    @classmethod
    def fit(
        cls,
        rows: Sequence[Row],
        scores: Matrix,
        answers: Sequence[str],
        settings: DistillSettings,
        tokens: Values | None = None,
        held_out: tuple[Sequence[Row], Matrix] | None = None,
    ) -> Self:
        """`scores` are the training rows × `answers`: V if `tokens` is given, and else logits.

        A teacher that was tuned on `rows` is too sure of them, so `held_out` sets its temperature.
        """
        reading = cls(answers, settings, tokens)
        if settings.transform.startswith("centred"):
            reading = reading.centred_on(scores)
        if settings.transform == "centred-by-question":
            reading = replace(reading, question_means=_question_means(rows, scores))
        if settings.candidates == "question":
            reading = replace(reading, candidates=Candidates(rows, answers))
        if settings.calibrate:
            temperature = reading._best_temperature(*(held_out or (rows, scores)))
            reading = replace(reading, temperature=temperature)
        return reading

    def centred_on(self, scores: Matrix) -> Self:
        """The same, with each answer's mean taken from these scores."""
        return replace(self, mean=_mean(blocks(scores)))

    def logits(self, rows: Sequence[Row], scores: Matrix) -> Matrix:
        """It reads the rows' images and questions, and never their answers."""
        return changed(scores, partial(self._logits, rows))

    def _logits(self, rows: Sequence[Row], places: Positions, scores: Values) -> Values:
        some = [rows[n] for n in places]
        logits = self._transformed(some, scores) / np.float32(self.temperature)
        if (allowed := self._allowed(some, logits)).all():
            return logits
        worst = logits.min(1, where=allowed, initial=np.inf, keepdims=True)
        # The second term keeps the gap where float32 is too coarse to hold the first.
        gap = RULED_OUT_GAP * max(1, self.settings.temperature) + np.abs(np.spacing(worst))
        return np.where(allowed, logits, worst - gap)

    def _allowed(self, rows: Sequence[Row], logits: Values) -> Mask:
        """Each row's candidates, of those that were scored. If none was, all that were."""
        scored = np.isfinite(logits)
        if not self.candidates:
            return scored
        allowed = scored & self.candidates.of(rows)
        return np.where(allowed.any(1, keepdims=True), allowed, scored)

    def _transformed(self, rows: Sequence[Row], scores: Values) -> Values:
        if self.tokens is None:
            return scores
        match self.settings.transform:
            case "inverse":
                return inverse(scores)
            case "negative":
                return -scores
            case "normalised":
                return -scores / self.tokens
            case "centred":
                # What is left is how much more likely than usual an answer is for this row.
                return self.mean - scores
            case "centred-by-question":
                means = [self.question_means.get(row.question, self.mean) for row in rows]
                return np.array(means, np.float32).reshape(scores.shape) - scores

    def _best_temperature(self, rows: Sequence[Row], scores: Matrix) -> float:
        """From the rows that accept one of their candidates: no temperature helps the others.

        Of several such answers, the one that the teacher likes best counts as true.
        """
        column, by_row = {name: n for n, name in enumerate(self.answers)}, reader(scores)

        def truth(row: Row, logits: Values, allowed: Mask) -> int:
            accepted = [column[name] for name in (row.answer, *row.also_accepted) if name in column]
            return max((n for n in accepted if allowed[n]), key=logits.__getitem__, default=-1)

        def read(places: Positions) -> tuple[Values, Mask, Positions]:
            some = [rows[n] for n in places.tolist()]
            logits = self._transformed(some, by_row[places])
            allowed = self._allowed(some, logits)
            return logits, allowed, np.array(list(map(truth, some, logits, allowed)), np.intp)

        return fitted_temperature(read, *scores.shape)


def _mean(parts: Iterable[Values]) -> Values:
    """Of each answer, over the rows that have scored it."""
    sums = counts = np.zeros(())
    for scores in parts:
        scored = np.isfinite(scores)
        sums = sums + np.where(scored, scores, 0).sum(0, np.float64)
        counts = counts + scored.sum(0)
    return (sums / counts.clip(min=1)).astype(np.float32)


def _question_means(rows: Sequence[Row], scores: Matrix) -> dict[str, Values]:
    """Not of a rare question, whose mean would cancel much of each row's own score."""
    by_row, width = reader(scores), scores.shape[1]
    return {
        question: _mean(by_row[np.array(places[some])] for some in row_blocks(len(places), width))
        for question, places in grouped(range(len(rows)), lambda n: rows[n].question).items()
        if len({rows[n].image_key for n in places}) >= FEWEST_FRAMES
    }
