"""A teacher's logits: its scores read by key and answer, then transformed and calibrated."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from logitbank.cache.errors import LogitbankError
from logitbank.cache.matrix import Matrix, blocks, changed, matrix_of, reader, whole
from logitbank.cache.selection import Cells
from logitbank.cache.store import Store
from logitbank.cache.values import Mask, Positions, Values, inverse, row_blocks
from logitbank.pipeline.data.candidates import FEWEST_FRAMES, Candidates
from logitbank.pipeline.data.rows import Row, as_stored, grouped, in_fixed_order
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.scoring.inspection import teacher_fault
from logitbank.pipeline.scoring.teacher_choice import spelled_for
from logitbank.pipeline.settings import DistillSettings
from logitbank.pipeline.teachers.fitted import FITTED

# The range in which a temperature is sought, and the steps of that bisection.
COLDEST, HOTTEST = 1e-6, 1e6
HALVINGS = 30
# The most that a temperature is fitted on, which is plenty for one number.
MOST_ROWS, MOST_CELLS = 10_000, 2**23
# Of the rows at some positions: the logits, the allowed answers, and the true one's column, which
# is -1 where that is not allowed.
Read = Callable[[Positions], tuple[Values, Mask, Positions]]
# How far a ruled-out answer lies below the worst candidate, in nats, once δ has softened both.
# It is finite, so that logits can still be subtracted, averaged and drawn.
RULED_OUT_GAP = 15.0


def _fitted_temperature(read: Read, rows: int, answers: int) -> float:
    """The temperature that makes the true answers likeliest, in a softmax over the allowed ones.

    A row whose true answer is not allowed is left out. A teacher that is no better than chance
    gets the hottest temperature, and so is all but flat.
    """
    counts = np.concatenate([_choices(*read(np.r_[some])) for some in row_blocks(rows, answers)])
    # A row with one candidate is certain at any temperature.
    if not len(telling := np.flatnonzero(counts > 1)):
        return 1.0
    most = max(1, min(MOST_ROWS, MOST_CELLS // counts.max()))
    telling = telling[:: math.ceil(len(telling) / most)]
    # Each row's allowed answers are moved to its front.
    allowed = np.arange(counts.max()) < counts[telling, None]
    scores, truth = np.zeros(allowed.shape), np.empty(len(telling), np.intp)
    for some in row_blocks(len(telling), answers):
        logits, is_allowed, true_columns = read(telling[some])
        scores[some][allowed[some]] = logits[is_allowed]
        truth[some] = (is_allowed & (np.arange(answers) < true_columns[:, None])).sum(1)
    scores -= scores.max(1, where=allowed, initial=-np.inf, keepdims=True)
    scores[~allowed] = 0
    # One row's worth of doubt, or a teacher that is always right would get a temperature of zero.
    true, chance = scores[np.arange(len(scores)), truth], scores.mean(1, where=allowed)
    wanted = (true.sum() + chance.mean()) / (len(scores) + 1)

    # The likelihood peaks where the expected score, which falls with heat, is the true answers'.
    cold, hot = COLDEST, HOTTEST
    for _ in range(HALVINGS):
        middle = math.sqrt(cold * hot)
        odds = np.exp(scores / middle) * allowed
        expected = ((odds * scores).sum(1) / odds.sum(1)).mean()
        cold, hot = (middle, hot) if expected > wanted else (cold, middle)
    # Rounded, so that the last bit of an exponential does not differ between machines.
    return float(f"{hot:.3g}")


def _choices(_: Values, allowed: Mask, truth: Positions) -> Positions:
    """How many answers each row allows, or none where the true one is not among them."""
    return allowed.sum(1) * (truth >= 0)


@dataclass(frozen=True)
class Reading:
    """How a teacher's scores become logits: a transform, a temperature, and the candidates."""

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
        """The reading that `settings` ask for, with its means and temperature from these rows.

        `scores` are the training rows × `answers`: V if `tokens` is given, and else logits.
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
        """This reading, with each answer's mean taken from these scores."""
        return replace(self, mean=_mean(blocks(scores)))

    def logits(self, rows: Sequence[Row], scores: Matrix) -> Matrix:
        """The logits for these rows' scores. It never looks at the rows' answers."""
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
        """Each row's candidates that were scored or, if none was, all its scored answers."""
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
        """The temperature fitted on the rows that accept one of their candidates.

        Of several accepted answers, the one that the teacher likes best counts as true.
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

        return _fitted_temperature(read, *scores.shape)


def _mean(parts: Iterable[Values]) -> Values:
    """Each answer's mean score, over the rows in which it was scored."""
    sums = counts = np.zeros(())
    for scores in parts:
        scored = np.isfinite(scores)
        sums = sums + np.where(scored, scores, 0).sum(0, np.float64)
        counts = counts + scored.sum(0)
    return (sums / counts.clip(min=1)).astype(np.float32)


def _question_means(rows: Sequence[Row], scores: Matrix) -> dict[str, Values]:
    """Each common question's mean scores. A rare one's would cancel much of each row's score."""
    by_row, width = reader(scores), scores.shape[1]
    return {
        question: _mean(by_row[np.array(places[some])] for some in row_blocks(len(places), width))
        for question, places in grouped(range(len(rows)), lambda n: rows[n].question).items()
        if len({rows[n].image_key for n in places}) >= FEWEST_FRAMES
    }


@dataclass(frozen=True)
class Targets:
    """A teacher's logits, as rows × the answers that it knows."""

    answers: Sequence[str]
    logits: Matrix

    def best(self) -> list[str]:
        """The teacher's answer to each row."""
        return [self.answers[n] for n in self._best]

    def is_right(self, rows: Sequence[Row]) -> NDArray[np.bool_]:
        guesses = zip(rows, self.best(), strict=True)
        return np.array([row.truth_for(guess) == guess for row, guess in guesses])

    @cached_property
    def _best(self) -> Positions:
        return np.concatenate([logits.argmax(axis=1) for logits in blocks(self.logits)])


def mixture(teachers: Sequence[Targets], shares: Sequence[float]) -> Targets:
    """The teachers' probabilities, averaged with these weights, in place of logits."""
    from scipy.special import softmax

    answers = sorted({answer for teacher in teachers for answer in teacher.answers})
    chances = np.zeros((len(teachers[0].logits), len(answers)), np.float32)
    for teacher, share in zip(teachers, shares, strict=True):
        columns = np.searchsorted(answers, teacher.answers)
        chances[:, columns] += share * softmax(whole(teacher.logits), 1)
    return Targets(answers, chances)


class CachedTeacher:
    """A frozen teacher's store, as it teaches one step's training rows."""

    def __init__(
        self,
        store: Store,
        rows: Sequence[Row],
        spelled: Mapping[str, str],
        settings: DistillSettings,
        validation: tuple[Store, Sequence[Row]] | None = None,
    ) -> None:
        """`spelled` maps each answer to its label. `settings` say how the scores are read.

        A teacher that was tuned on `rows` is measured on the store and the rows of `validation`.
        """
        self.store, self.rows = store, in_fixed_order(rows)
        # Published scores cover the authors' answers, which may be only some of ours.
        known = store.labels if store.teacher["kind"] == IMPORTED else store.teacher.get("answers")
        labels = spelled_for(known, spelled)
        self._spelled = dict(zip(labels, as_stored(labels.values(), store.labels), strict=True))
        scores, names, held_out = self._scores(store, self.rows), list(self._spelled), None
        if validation:
            measured = in_fixed_order(validation[1])
            held_out = measured, self._scores(validation[0], measured)
        tokens = self._tokens(settings)
        self.reading = reading = Reading.fit(self.rows, scores, names, settings, tokens, held_out)
        self.targets = Targets(names, reading.logits(self.rows, scores))
        right, measured = self.targets.is_right(self.rows), self.rows
        if held_out:
            if settings.transform == "centred":
                # Stored weights were measured so, and must not move.
                reading = reading.centred_on(held_out[1])
            measured = held_out[0]
            right = Targets(names, reading.logits(*held_out)).is_right(measured)
        answers = np.array([row.answer for row in measured])
        self.accuracy = float(right.mean())
        self.accuracy_by_answer = {
            a: float(right[answers == a].mean()) for a in {*answers.tolist()}
        }

    @property
    def is_fitted(self) -> bool:
        """Whether it was fitted on the training rows, so that its scores there are out of fold."""
        return self.store.teacher["kind"] == FITTED

    @cached_property
    def fault(self) -> str | None:
        """Why the teacher has nothing to teach, if that is so.

        Rows that all have one answer are not checked, as a sound teacher may score those alike.
        """
        if len({row.answer for row in self.rows}) == 1:
            return None
        keys = list(dict.fromkeys(row.key for row in self.rows))
        labels = list(dict.fromkeys(self._spelled.values()))
        chunks = self.store.read_by_chunk(self.store.positions(keys), labels, self.store.quantity)
        return teacher_fault(values for _, values in chunks)

    def targets_for(self, store: Store, rows: Sequence[Row]) -> Targets:
        """Its logits on other rows, which need no answers, read as on the training rows."""
        return Targets(self.reading.answers, self.reading.logits(rows, self._scores(store, rows)))

    def targets_in(self, cells: Cells, rows: Sequence[Row]) -> Targets:
        """The same for rows that no store has, from their cells in the bank."""
        column = {label: n for n, label in enumerate(cells.labels)}
        scores = cells.read()[:, [column[label] for label in self._spelled.values()]]
        return Targets(self.reading.answers, self.reading.logits(rows, scores))

    def _scores(self, store: Store, rows: Sequence[Row]) -> Matrix:
        keys = [row.key for row in rows]
        return matrix_of(store, keys, list(self._spelled.values()), store.quantity)

    def _tokens(self, settings: DistillSettings) -> Values | None:
        store = self.store
        if store.quantity == "logits":
            return None
        if settings.transform == "normalised" and not store.tokens:
            raise LogitbankError(
                f"{store.path} has no token counts. Choose another `distill.transform`."
            )
        labels = self._spelled.values()
        return np.array([store.tokens.get(label, 1) for label in labels], np.float32)
