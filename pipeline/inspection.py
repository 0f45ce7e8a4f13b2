"""Looking into what we have written: is it whole, and how good a teacher is it?"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from logitbank.cache import bank
from logitbank.cache.bundle import Bundle
from logitbank.cache.errors import DamageError, LogitbankError
from logitbank.cache.features import Features, is_features_file
from logitbank.cache.files import read_sealed, size_of
from logitbank.cache.store import ROOT, Store, inverse
from logitbank.pipeline import checkpoint
from logitbank.pipeline.lvlm import adapter, grounding

FAVOURITES = 5
BUNDLES: dict[type[Bundle], str] = {
    checkpoint.Checkpoint: checkpoint.WEIGHTS,
    adapter.Adapter: adapter.WEIGHTS,
    grounding.Grounded: grounding.WEIGHTS,
}


def problems(path: Path) -> Iterator[DamageError]:
    """Every damaged file of a store, a features file, a checkpoint or a bank. Changes nothing."""
    if not path.exists():
        raise LogitbankError(f"There is nothing at {path}.")
    try:
        if path.is_file():
            if not is_features_file(path):
                raise LogitbankError(f"{path} is not a features file.")
            Features(path)
        elif any((path / name).exists() for name in (bank.MARKER, "cells", "runs")):
            read_sealed(path / bank.MARKER, bank.FORMAT_VERSION)
            for shelf in bank.Bank(path).shelves():
                yield from shelf.problems()
            for run in sorted(path.glob("runs/[!.]*")):
                yield from problems(run)
        elif kinds := [k for k, file in BUNDLES.items() if k.is_at(path) or (path / file).exists()]:
            saved = kinds[0](path)
            yield from saved.problems()
            if isinstance(saved, grounding.Grounded) and (path / grounding.ADAPTER_FOLDER).exists():
                yield from problems(path / grounding.ADAPTER_FOLDER)
        elif not any((path / name).exists() for name in (ROOT, "logits", "row")):
            raise LogitbankError(f"{path} is not a store, a checkpoint or a bank.")
        else:
            yield from Store(path).problems()
    except DamageError as problem:
        yield problem


def describe_store(store: Store) -> dict[str, Any]:
    """Entropy is the median over rows, at temperature 1, as a share of a uniform guess's."""
    store.verify()
    favourites: Counter[str] = Counter()
    entropies: dict[str, list[Any]] = {}
    for _, values in store.whole_chunks():
        is_vlm = store.quantity == "loss"
        forms = {"negative": -values, "inverse": inverse(values)} if is_vlm else {"logits": values}
        favourites.update(store.labels[n] for n in next(iter(forms.values())).argmax(axis=1))
        for name, logits in forms.items():
            logs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
            entropies.setdefault(name, []).append(-(np.exp(logs) * logs).sum(axis=1))
    most = np.log(max(2, len(store.labels)))
    return {
        "teacher": store.teacher,
        "fingerprint": store.fingerprint,
        "rows": len(store.keys),
        "labels": len(store.labels),
        "bytes": size_of(store.path),
        "accuracy": store.accuracy,
        "entropy": {k: float(np.median(np.concatenate(v)) / most) for k, v in entropies.items()},
        "favourites": {k: n / len(store.keys) for k, n in favourites.most_common(FAVOURITES)},
    }
