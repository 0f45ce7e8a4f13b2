"""A teacher's logits for some rows, read from its store by key and by answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from logitbank.cache.batch import Values
from logitbank.cache.store import Store, inverse
from logitbank.pipeline.data.rows import Row


@dataclass(frozen=True)
class Targets:
    """Rows × the answers that this teacher knows."""

    answers: Sequence[str]
    logits: Values

    def accuracy(self, rows: Sequence[Row]) -> float:
        best = self.logits.argmax(axis=1)
        return float(
            np.mean([self.answers[n] == r.answer for n, r in zip(best, rows, strict=True)])
        )


def student_targets(store: Store, rows: Sequence[Row]) -> Targets:
    return Targets(store.labels, store.read([row.key for row in rows]))


def vlm_targets(
    store: Store, rows: Sequence[Row], spelled: Mapping[str, str], transform: str
) -> Targets:
    """`spelled` maps each answer to the text that the VLM scored for it."""
    loss = store.read([row.key for row in rows], list(spelled.values()), "loss")
    return Targets(list(spelled), inverse(loss) if transform == "inverse" else -loss)
