"""Finding every damaged file of an artifact or a bank. Nothing is changed."""

from collections.abc import Iterator
from pathlib import Path

from logitbank.cache import replies
from logitbank.cache.artifact import ENCODER_FOLDER, TEXT_ENCODER_FOLDER, Artifact, TrainedModel
from logitbank.cache.bank import FORMAT_VERSION, MARKER, UNFINISHED_VERSION, Bank, is_bank
from logitbank.cache.errors import DamageError, LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.files import damaged_files, is_litter, read_sealed, require_checksum
from logitbank.cache.store import Store
from logitbank.pipeline.lvlm.grounding.checkpoint import GroundingCheckpoint
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.vlm.adapters.adapter import Adapter

MODELS: tuple[type[TrainedModel], ...] = (Checkpoint, Adapter, GroundingCheckpoint)
# The bank's folders of JSON records, and the latest format version of each.
RECORDS = {
    "origins": FORMAT_VERSION,
    "projects": FORMAT_VERSION,
    "replies": replies.FORMAT_VERSION,
    "unfinished": UNFINISHED_VERSION,
}


def problems(path: Path) -> Iterator[DamageError]:
    if not path.exists():
        raise LogitbankError(f"There is nothing at {path}.")
    try:
        if is_bank(path):
            yield from _bank_problems(path)
            return
        artifact = _kind_at(path)(path)
        yield from artifact.problems()
        if isinstance(artifact, TrainedModel):
            yield from _included_problems(artifact)
    except DamageError as problem:
        yield problem


def _kind_at(path: Path) -> type[Artifact]:
    """The kind of artifact at `path`. A model that lost its description is known by weights."""
    kinds: list[type[Artifact]] = [
        m for m in MODELS if m.is_at(path) or (path / m.weights).exists()
    ]
    kinds += [kind for kind in (Store, Features) if kind.is_at(path)]
    if not kinds:
        raise LogitbankError(f"{path} is not a store, a features file, a trained model or a bank.")
    return kinds[0]


def _bank_problems(root: Path) -> Iterator[DamageError]:
    read_sealed(root / MARKER, FORMAT_VERSION)
    bank = Bank(root)
    for partition in bank.partitions():
        yield from partition.problems()
    for run in bank.kept("runs"):
        if any(kind.is_at(run) for kind in MODELS):
            yield from problems(run)
        else:
            yield DamageError(run, "has lost its description")
    for folder, version in RECORDS.items():
        for file in sorted((root / folder).glob("**/*.json")):
            if not any(map(is_litter, file.relative_to(root).parents)):
                yield from _record_problems(file, version)


def _record_problems(file: Path, version: int) -> Iterator[DamageError]:
    try:
        record = read_sealed(file, version)
        if "tensors" in record:
            require_checksum(file.with_suffix(".safetensors"), record["tensors"])
    except DamageError as problem:
        yield problem


def _included_problems(model: TrainedModel) -> Iterator[DamageError]:
    """Damage to a published model's encoders, experts and adapter. The bank's copy has none."""
    if model.folder.resolve().parts[-2:] == ("runs", model.run):
        return
    encoder = model.about.get("features", model.about).get("encoder", {})
    # One of release 0.1.0, which has no `software`, may have been copied from the bank.
    is_due = "software" in model.about or (model.folder / ENCODER_FOLDER).exists()
    if is_due and "files" in encoder and not encoder["revision"]:
        yield from damaged_files(model.folder / ENCODER_FOLDER, encoder["files"])
    text_encoder = model.text_encoder if isinstance(model, Checkpoint) else None
    if text_encoder and not text_encoder["revision"]:
        yield from damaged_files(model.folder / TEXT_ENCODER_FOLDER, text_encoder["files"])
    if isinstance(model, Checkpoint):
        model.expert_files()
    if isinstance(model, GroundingCheckpoint) and model.adapter_folder:
        if model.adapter_folder.exists():
            yield from problems(model.adapter_folder)
        else:
            yield DamageError(model.adapter_folder, "is missing")
