"""A teacher's logits for some rows, read from its store by key and by answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from logitbank.cache.errors import LogitbankError
from logitbank.cache.matrix import Matrix, blocks, matrix_of, whole
from logitbank.cache.store import Store
from logitbank.cache.values import Positions, Values
from logitbank.pipeline.data.rows import Row, as_stored, in_fixed_order
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.scoring.choosing import spelled_for
from logitbank.pipeline.scoring.inspection import teacher_fault
from logitbank.pipeline.settings import DistillSettings
from logitbank.pipeline.training.readings import Reading


@dataclass(frozen=True)
class Targets:
    """Rows × the answers that this teacher knows."""

    answers: Sequence[str]
    logits: Matrix

    def best(self) -> list[str]:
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
        own = share * softmax(whole(teacher.logits), 1)
        chances[:, np.searchsorted(answers, teacher.answers)] += own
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

    @cached_property
    def fault(self) -> str | None:
        """None where all rows have one answer, as a sound teacher may score those alike."""
        if len({row.answer for row in self.rows}) == 1:
            return None
        keys = list(dict.fromkeys(row.key for row in self.rows))
        labels = list(dict.fromkeys(self._spelled.values()))
        chunks = self.store.read_by_chunk(self.store.positions(keys), labels, self.store.quantity)
        return teacher_fault(values for _, values in chunks)

    def targets_for(self, store: Store, rows: Sequence[Row]) -> Targets:
        """Other rows of this teacher's, in their order, read as the training rows are.

        They need no answers.
        """
        return Targets(self.reading.answers, self.reading.logits(rows, self._scores(store, rows)))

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
        return np.array([store.tokens.get(own, 1) for own in self._spelled.values()], np.float32)
