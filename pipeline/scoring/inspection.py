"""What a store holds, and how good a teacher it is."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from logitbank.cache.files import size_of
from logitbank.cache.store import Store
from logitbank.cache.values import Values, inverse

FAVOURITES = 5
# In nats. A scorer's rounding alone moves a loss by up to 1e-4, and a real model by far more.
SAME_LOSS = 1e-3


def teacher_fault(blocks: Iterable[Values]) -> str | None:
    """Why these rows of losses or logits tell a student nothing, if they do not."""
    lowest, highest, rows = np.array(np.inf), np.array(0.0), 0
    for loss in blocks:
        # A softmax is blind to what is added to a whole row.
        relative = np.nan_to_num(loss - loss.min(axis=1, keepdims=True))
        lowest, highest = np.minimum(lowest, relative.min(0)), np.maximum(highest, relative.max(0))
        rows += len(loss)
        if loss.shape[1] < 2 or (highest - lowest).max() > SAME_LOSS:
            return None
    if highest.max() <= SAME_LOSS:
        return "scores all answers equally, in every row"
    return "gives every row the same scores, whatever its image and question" if rows > 1 else None


@dataclass(frozen=True)
class StoreSummary:
    """What `inspect` shows. Its fields are the keys of `inspect --json`."""

    teacher: dict[str, Any]
    fingerprint: str
    software: list[dict[str, str]]
    fault: str | None
    shortlist: dict[str, Any]
    rows: int
    labels: int
    bytes: int
    accuracy: float
    # By transform: the median over rows, at temperature 1, as a share of a uniform guess's.
    entropy: dict[str, float]
    favourites: dict[str, float]  # the share of rows in which each label scores best


def describe_store(store: Store) -> StoreSummary:
    from scipy.special import entr, softmax

    store.verify()
    favourites: Counter[str] = Counter()
    entropies: dict[str, list[Any]] = {}
    for _, values in store.whole_chunks():
        is_vlm = store.quantity == "loss"
        forms = {"negative": -values, "inverse": inverse(values)} if is_vlm else {"logits": values}
        favourites.update(store.labels[n] for n in next(iter(forms.values())).argmax(axis=1))
        for name, logits in forms.items():
            entropies.setdefault(name, []).append(entr(softmax(logits, axis=1)).sum(axis=1))
    most = np.log(max(2, len(store.labels)))
    return StoreSummary(
        teacher=store.teacher,
        fingerprint=store.fingerprint,
        software=store.software,
        fault=teacher_fault(values for _, values in store.whole_chunks()),
        shortlist=store.shortlist,
        rows=len(store.keys),
        labels=len(store.labels),
        bytes=size_of(store.path),
        accuracy=store.accuracy,
        entropy={k: float(np.median(np.concatenate(v)) / most) for k, v in entropies.items()},
        favourites={k: n / len(store.keys) for k, n in favourites.most_common(FAVOURITES)},
    )
