"""A teacher's logits for some rows, read from its store by key and by answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from logitbank.cache.errors import LogitbankError
from logitbank.cache.store import Store
from logitbank.cache.values import Values, inverse
from logitbank.pipeline.data.rows import Row, in_fixed_order
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.scoring.choosing import spelled_for
from logitbank.pipeline.scoring.inspection import teacher_fault


@dataclass(frozen=True)
class Targets:
    """Rows × the answers that this teacher knows."""

    answers: Sequence[str]
    logits: Values

    def is_right(self, rows: Sequence[Row]) -> NDArray[np.bool_]:
        best = self.logits.argmax(axis=1)
        return np.array([self.answers[n] == row.answer for n, row in zip(best, rows, strict=True)])


class CachedTeacher:
    """A frozen teacher's store, as it teaches one step's training rows."""

    def __init__(
        self,
        store: Store,
        rows: Sequence[Row],
        spelled: Mapping[str, str],
        transform: str,
        validation: tuple[Store, Sequence[Row]] | None = None,
    ) -> None:
        """`spelled` maps each answer to its label. `transform` makes logits of a VLM's loss.

        A teacher that was tuned on `rows` is measured on the store and the rows of `validation`.
        """
        self.store, self.rows = store, in_fixed_order(rows)
        # Published scores cover the authors' answers, which may be only some of ours.
        known = store.labels if store.teacher["kind"] == IMPORTED else store.teacher.get("answers")
        self._spelled, self._transform = spelled_for(known, spelled), transform
        self.targets = self._targets(store, self.rows)
        right, measured = self.targets.is_right(self.rows), self.rows
        if validation:
            measured = list(validation[1])
            right = self._targets(*validation).is_right(measured)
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
        return teacher_fault(self.store.read(keys, labels, self.store.quantity))

    def _targets(self, store: Store, rows: Sequence[Row]) -> Targets:
        labels = list(self._spelled.values())
        values = store.read([row.key for row in rows], labels, store.quantity)
        if store.quantity == "logits":
            return Targets(list(self._spelled), values)
        if self._transform == "normalised" and not store.tokens:
            raise LogitbankError(
                f"{store.path} has no token counts. Choose another `distill.transform`."
            )
        tokens = np.array([store.tokens.get(label, 1) for label in labels], np.float32)
        return Targets(list(self._spelled), logits_from_loss(values, tokens, self._transform))


def logits_from_loss(loss: Values, tokens: Values, transform: str) -> Values:
    match transform:
        case "inverse":
            return inverse(loss)
        case "negative":
            return -loss
        case "normalised":
            return -loss / tokens
        case "centred":
            # What is left is how much more likely than usual an answer is for this row.
            return loss.mean(axis=0, dtype=np.float64).astype(np.float32) - loss
    raise ValueError(transform)
