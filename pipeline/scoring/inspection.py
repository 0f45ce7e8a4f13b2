"""How good a teacher a store is."""

from collections import Counter
from typing import Any

import numpy as np

from logitbank.cache.files import size_of
from logitbank.cache.store import Store
from logitbank.cache.values import Values, inverse

FAVOURITES = 5
# In nats. A scorer's rounding alone moves a loss by up to 1e-4, and a real model by far more.
SAME_LOSS = 1e-3


def teacher_fault(loss: Values) -> str | None:
    """Why these losses or logits, as rows × answers, tell a student nothing, if they do not."""
    # A softmax is blind to what is added to a whole row.
    relative = loss - loss.min(axis=1, keepdims=True)
    if loss.shape[1] < 2 or np.ptp(relative, axis=0).max() > SAME_LOSS:
        return None
    if relative.max() <= SAME_LOSS:
        return "scores all answers equally, in every row"
    if len(loss) > 1:
        return "gives every row the same scores, whatever its image and question"
    return None


def describe_store(store: Store) -> dict[str, Any]:
    """Entropy is the median over rows, at temperature 1, as a share of a uniform guess's."""
    store.verify()
    favourites: Counter[str] = Counter()
    entropies: dict[str, list[Any]] = {}
    extremes = []
    for _, values in store.whole_chunks():
        is_vlm = store.quantity == "loss"
        forms = {"negative": -values, "inverse": inverse(values)} if is_vlm else {"logits": values}
        favourites.update(store.labels[n] for n in next(iter(forms.values())).argmax(axis=1))
        for name, logits in forms.items():
            logs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
            entropies.setdefault(name, []).append(-(np.exp(logs) * logs).sum(axis=1))
        # The first rows, and those with an answer's extremes, stand for a chunk.
        relative = values - values.min(axis=1, keepdims=True)
        telling = {*relative.argmin(0), *relative.argmax(0), *range(min(2, len(values)))}
        extremes.append(relative[sorted(telling)])
    most = np.log(max(2, len(store.labels)))
    return {
        "teacher": store.teacher,
        "fingerprint": store.fingerprint,
        "software": store.software,
        "fault": teacher_fault(np.concatenate(extremes)),
        "rows": len(store.keys),
        "labels": len(store.labels),
        "bytes": size_of(store.path),
        "accuracy": store.accuracy,
        "entropy": {k: float(np.median(np.concatenate(v)) / most) for k, v in entropies.items()},
        "favourites": {k: n / len(store.keys) for k, n in favourites.most_common(FAVOURITES)},
    }
