"""How a teacher's scores become logits. A reading is fitted once, and applies to any rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from logitbank.cache.values import Values, inverse
from logitbank.pipeline.data.rows import Row, grouped
from logitbank.pipeline.settings import DistillSettings
from logitbank.pipeline.training.calibration import fitted_temperature
from logitbank.pipeline.training.candidates import FEWEST_FRAMES, Candidates

# How far a ruled-out answer lies below the worst candidate, in nats, once δ has softened both.
# It is finite, so that logits can still be subtracted, averaged and drawn.
RULED_OUT_GAP = 15.0


@dataclass(frozen=True)
class Reading:
    """The transform, then the temperature, then the choice of candidates."""

    answers: Sequence[str]
    settings: DistillSettings
    tokens: Values | None  # in each answer. None if the scores are logits, and not V
    mean: Values  # each answer's score, over the training rows
    question_means: Mapping[str, Values] = field(default_factory=dict)
    candidates: Candidates | None = None
    temperature: float = 1.0

    @classmethod
    def fit(
        cls,
        rows: Sequence[Row],
        scores: Values,
        answers: Sequence[str],
        settings: DistillSettings,
        tokens: Values | None = None,
        held_out: tuple[Sequence[Row], Values] | None = None,
    ) -> Self:
        """`scores` are the training rows × `answers`: V if `tokens` is given, and else logits.

        A teacher that was tuned on `rows` is too sure of them, so `held_out` sets its temperature.
        """
        reading = cls(answers, settings, tokens, _mean(scores))
        if settings.transform == "centred-by-question":
            reading = replace(reading, question_means=_question_means(rows, scores))
        if settings.candidates == "question":
            reading = replace(reading, candidates=Candidates(rows, answers))
        if settings.calibrate:
            temperature = reading._best_temperature(*(held_out or (rows, scores)))
            reading = replace(reading, temperature=temperature)
        return reading

    def centred_on(self, scores: Values) -> Self:
        """The same, with each answer's mean taken from these scores."""
        return replace(self, mean=_mean(scores))

    def logits(self, rows: Sequence[Row], scores: Values) -> Values:
        """It reads the rows' images and questions, and never their answers."""
        logits = self._transformed(rows, scores) / np.float32(self.temperature)
        if not self.candidates:
            return logits
        allowed = self.allowed(rows)
        worst = logits.min(1, where=allowed, initial=np.inf, keepdims=True)
        # The second term keeps the gap where float32 is too coarse to hold the first.
        gap = RULED_OUT_GAP * max(1, self.settings.temperature) + np.abs(np.spacing(worst))
        return np.where(allowed, logits, worst - gap)

    def allowed(self, rows: Sequence[Row]) -> NDArray[np.bool_]:
        """Rows × answers: each row's candidates."""
        if self.candidates:
            return self.candidates.of(rows)
        return np.ones((len(rows), len(self.answers)), bool)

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

    def _best_temperature(self, rows: Sequence[Row], scores: Values) -> float:
        """From the rows whose true answer is a candidate: no temperature helps the others."""
        column, allowed = {answer: n for n, answer in enumerate(self.answers)}, self.allowed(rows)
        truth = np.array([column.get(row.answer, -1) for row in rows], np.intp)
        usable = (truth >= 0) & allowed[np.arange(len(rows)), truth]
        logits = self._transformed(rows, scores)
        return fitted_temperature(logits[usable], allowed[usable], truth[usable])


def _mean(scores: Values) -> Values:
    return scores.mean(axis=0, dtype=np.float64).astype(np.float32)


def _question_means(rows: Sequence[Row], scores: Values) -> dict[str, Values]:
    """Not of a rare question, whose mean would cancel much of each row's own score."""
    return {
        question: _mean(scores[places])
        for question, places in grouped(range(len(rows)), lambda n: rows[n].question).items()
        if len({rows[n].image_key for n in places}) >= FEWEST_FRAMES
    }
