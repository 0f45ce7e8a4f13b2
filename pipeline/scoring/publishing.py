"""From a teacher or encoder, by way of the bank, to a published store or features file."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

import numpy as np

from logitbank.cache import features
from logitbank.cache.bank import Bank
from logitbank.cache.errors import DamageError, LogitbankError
from logitbank.cache.files import read_sealed, write_sealed
from logitbank.cache.keys import digest
from logitbank.cache.selection import Cells, Selection
from logitbank.cache.shard import Values
from logitbank.cache.store import CHUNK_CELLS, ROOT, Store, require_store_or_nothing, write_store
from logitbank.pipeline.data.rows import Row, answer_name, by_frame
from logitbank.pipeline.data.task import origin_of
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.filling import HitCounts, fill
from logitbank.pipeline.scoring.token_counts import keep_counts, token_counts
from logitbank.pipeline.teachers.base import TeacherSpec
from logitbank.pipeline.teachers.encoder import EncoderSpec
from logitbank.pipeline.teachers.vlm import VlmSpec

NOTE_VERSION = 1


def cache_scores(
    spec: TeacherSpec,
    rows: Sequence[Row],
    labels: Sequence[str],
    out: Path,
    bank: Bank,
    workers: Workers | None = None,
    spellings: Mapping[str, str] | None = None,
) -> HitCounts:
    """Write the teacher's scores to the store `out`. `spellings` has some answers' labels."""
    require_store_or_nothing(out)
    origin, note = origin_of(rows), bank.memo(out)
    said = [[row.key for row in rows], [row.answer for row in rows]]
    wanted = digest([spec.name, spec.recipe, said, list(labels), dict(spellings or {})])
    partition = bank.partition(digest(spec.recipe))
    if _is_current(out, note, wanted) and not partition.select(said[0], labels).misses():
        return HitCounts(len(rows), len(labels), 0, len(rows) * len(labels))
    adopt_store(out, bank, origin)
    tokens = token_counts(spec, labels, bank) if isinstance(spec, VlmSpec) else {}
    cells, hits = fill(bank, spec, rows, labels, origin, workers or Workers())
    about = {
        "teacher": {"name": spec.name, **spec.recipe},
        "fingerprint": digest(spec.recipe),
        "quantity": spec.quantity,
        "accuracy": teacher_accuracy(cells, rows, spec.quantity, spellings),
        "tokens": tokens,
    }
    write_store(out, cells, about)
    if bank.writable:
        write_sealed(note, {"store": Store(out).checksum, "of": wanted}, NOTE_VERSION)
    return hits


def cache_features(
    spec: EncoderSpec, rows: Sequence[Row], out: Path, bank: Bank, workers: Workers | None = None
) -> HitCounts:
    """Write the features of the rows' images to the HDF5 file `out`."""
    features.require_features_or_nothing(out)
    adopt_features(out, bank, origin_of(rows))
    cells, hits = fill_features(spec, rows, bank, workers or Workers())
    features.write_features(out, cells, spec.description, digest(spec.recipe))
    return hits


def fill_features(
    spec: EncoderSpec, rows: Sequence[Row], bank: Bank, workers: Workers
) -> tuple[Selection, HitCounts]:
    """The banked features of the rows' images, each image once."""
    images, image_key = [frame[0] for frame in by_frame(rows)], attrgetter("image_key")
    return fill(bank, spec, images, features.LABELS, origin_of(rows), workers, image_key)


def adopt_store(path: Path, bank: Bank, origin: str) -> None:
    """Take what is whole in a store into the bank. It may have come from another machine."""
    if bank.writable and (path / ROOT).exists():
        with suppress(DamageError):
            store = Store(path)
            keep_counts(store.tokens, store.fingerprint, bank)
            _adopt(bank, store, store.labels, store.whole_chunks(), origin)


def adopt_features(path: Path, bank: Bank, origin: str) -> None:
    if bank.writable:
        with suppress(DamageError):
            found = features.Features(path)
            _adopt(bank, found, features.LABELS, found.chunks(), origin)


def teacher_accuracy(
    cells: Cells, rows: Sequence[Row], quantity: str, spellings: Mapping[str, str] | None = None
) -> float:
    """Taken now, because a store keeps no row's true answer."""
    answers = {label: answer for answer, label in (spellings or {}).items()}
    names = [answers.get(label, answer_name(label)) for label in cells.labels]
    height, right = max(1, CHUNK_CELLS // len(names)), 0
    for start in range(0, len(rows), height):
        values = cells.read(start, start + height)
        best = values.argmin(1) if quantity == "loss" else values.argmax(1)
        right += sum(names[column] == rows[start + n].answer for n, column in enumerate(best))
    return right / len(rows)


def _is_current(out: Path, note: Path, wanted: str) -> bool:
    """Whether this bank wrote the store that is there, for the same request, and it is whole."""
    with suppress(LogitbankError):
        noted, store = read_sealed(note, NOTE_VERSION), Store(out)
        store.verify()
        return (noted["store"], noted["of"]) == (store.checksum, wanted)
    return False


def _adopt(
    bank: Bank,
    source: Store | features.Features,
    labels: Sequence[str],
    chunks: Iterable[tuple[list[str], Values]],
    origin: str,
) -> None:
    partition, keys = bank.partition(source.fingerprint), source.keys
    lacking = {keys[n] for miss in partition.select(keys, labels).misses() for n in miss.positions}
    for chunk_keys, values in chunks if lacking else ():
        if wanted := [n for n, key in enumerate(chunk_keys) if key in lacking]:
            cells = [chunk_keys[n] for n in wanted], labels, np.take(values, wanted, 0)
            partition.add(*cells, origin, scored_with=source.software)
