"""A teacher's logits for some rows, read from its store by key and by answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from logitbank.cache.errors import LogitbankError
from logitbank.cache.shard import Values
from logitbank.cache.store import Store, inverse
from logitbank.pipeline.data.rows import Row

# In nats. A scorer's rounding alone moves a loss by up to 1e-4, and a real model by far more.
SAME_LOSS = 1e-3


@dataclass(frozen=True)
class Targets:
    """Rows × the answers that this teacher knows."""

    answers: Sequence[str]
    logits: Values

    def is_right(self, rows: Sequence[Row]) -> NDArray[np.bool_]:
        best = self.logits.argmax(axis=1)
        return np.array([self.answers[n] == row.answer for n, row in zip(best, rows, strict=True)])


def student_targets(store: Store, rows: Sequence[Row]) -> Targets:
    return Targets(store.labels, store.read([row.key for row in rows]))


def vlm_targets(
    store: Store, rows: Sequence[Row], spelled: Mapping[str, str], transform: str
) -> Targets:
    """`spelled` maps each answer to the text that the VLM scored. `rows` are the training rows."""
    labels = list(spelled.values())
    loss = store.read([row.key for row in rows], labels, "loss")
    if transform == "normalised" and not store.tokens:
        raise LogitbankError(
            f"{store.path} has no token counts. Choose another `distill.transform`."
        )
    tokens = np.array([store.tokens.get(label, 1) for label in labels], np.float32)
    return Targets(list(spelled), logits_from_loss(loss, tokens, transform))


def teacher_fault(loss: Values) -> str | None:
    """Why a VLM's losses, as rows × answers, tell a student nothing, if they do not."""
    # A softmax is blind to what is added to a whole row.
    relative = loss - loss.min(axis=1, keepdims=True)
    if loss.shape[1] < 2 or np.ptp(relative, axis=0).max() > SAME_LOSS:
        return None
    if relative.max() <= SAME_LOSS:
        return "scores all answers equally, in every row"
    if len(loss) > 1:
        return "gives every row the same scores, whatever its image and question"
    return None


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
