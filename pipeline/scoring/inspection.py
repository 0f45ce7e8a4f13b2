"""Looking into what we have written: is it whole, and how good a teacher is it?"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from logitbank.cache.artifact import Artifact
from logitbank.cache.bank import FORMAT_VERSION, MARKER, Bank, is_bank
from logitbank.cache.errors import DamageError, LogitbankError
from logitbank.cache.features import Features, is_features_file
from logitbank.cache.files import is_litter, read_sealed, require_checksum, size_of
from logitbank.cache.store import ROOT, Store, inverse
from logitbank.pipeline.lvlm.grounding import run as grounding
from logitbank.pipeline.scoring.asking import ENCODER_FOLDER
from logitbank.pipeline.students import checkpoint
from logitbank.pipeline.training.targets import teacher_fault
from logitbank.pipeline.vlm import adapter

FAVOURITES = 5
ARTIFACTS: dict[type[Artifact], str] = {
    checkpoint.Checkpoint: checkpoint.WEIGHTS,
    adapter.Adapter: adapter.WEIGHTS,
    grounding.GroundingCheckpoint: grounding.WEIGHTS,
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
        elif is_bank(path):
            yield from _bank_problems(path)
        elif kinds := [
            k for k, file in ARTIFACTS.items() if k.is_at(path) or (path / file).exists()
        ]:
            yield from _model_problems(kinds[0](path))
        elif not any((path / name).exists() for name in (ROOT, "logits", "row")):
            raise LogitbankError(f"{path} is not a store, a checkpoint or a bank.")
        else:
            yield from Store(path).problems()
    except DamageError as problem:
        yield problem


def _bank_problems(root: Path) -> Iterator[DamageError]:
    read_sealed(root / MARKER, FORMAT_VERSION)
    bank = Bank(root)
    for partition in bank.partitions():
        yield from partition.problems()
    for run in bank.kept("runs"):
        if any(kind.is_at(run) for kind in ARTIFACTS):
            yield from problems(run)
        else:
            yield DamageError(run, "has lost its description")
    for folder in ("origins", "projects", "replies", "unfinished"):
        for file in sorted((root / folder).glob("**/*.json")):
            if not any(map(is_litter, file.relative_to(root).parents)):
                yield from _record_problems(file)


def _record_problems(file: Path) -> Iterator[DamageError]:
    try:
        record = read_sealed(file, FORMAT_VERSION)
        if "tensors" in record:
            require_checksum(file.with_suffix(".safetensors"), record["tensors"])
    except DamageError as problem:
        yield problem


def _model_problems(saved: Artifact) -> Iterator[DamageError]:
    """With the encoder and the adapter that a published one carries. The bank's copy has none."""
    yield from saved.problems()
    if saved.folder.resolve().parts[-2:] == ("runs", saved.run):
        return
    encoder = saved.about.get("features", saved.about).get("encoder", {})
    # One of release 0.1.0, which has no `software`, may have been copied from the bank.
    is_due = "software" in saved.about or (saved.folder / ENCODER_FOLDER).exists()
    if is_due and "files" in encoder and not encoder["revision"]:
        for name, expected in encoder["files"].items():
            try:
                require_checksum(saved.folder / ENCODER_FOLDER / name, expected)
            except DamageError as problem:
                yield problem
    if isinstance(saved, grounding.GroundingCheckpoint) and saved.adapter_folder:
        if saved.adapter_folder.exists():
            yield from problems(saved.adapter_folder)
        else:
            yield DamageError(saved.adapter_folder, "is missing")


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
        if is_vlm:
            # The first rows, and those with an answer's extremes, stand for a chunk.
            relative = values - values.min(axis=1, keepdims=True)
            telling = {*relative.argmin(0), *relative.argmax(0), *range(min(2, len(values)))}
            extremes.append(relative[sorted(telling)])
    most = np.log(max(2, len(store.labels)))
    return {
        "teacher": store.teacher,
        "fingerprint": store.fingerprint,
        "software": store.software,
        "fault": teacher_fault(np.concatenate(extremes)) if extremes else None,
        "rows": len(store.keys),
        "labels": len(store.labels),
        "bytes": size_of(store.path),
        "accuracy": store.accuracy,
        "entropy": {k: float(np.median(np.concatenate(v)) / most) for k, v in entropies.items()},
        "favourites": {k: n / len(store.keys) for k, n in favourites.most_common(FAVOURITES)},
    }
