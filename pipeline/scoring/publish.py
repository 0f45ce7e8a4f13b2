"""From a teacher or encoder, by way of the bank, to a published store or features file."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from logitbank.cache.artifact import Artifact
from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features, QuestionCells, write_features
from logitbank.cache.files import read_sealed, write_sealed
from logitbank.cache.keys import digest
from logitbank.cache.selection import Cells
from logitbank.cache.store import (
    TOKEN_COUNTS,
    Store,
    keep_token_counts,
    write_store,
)
from logitbank.cache.values import row_blocks
from logitbank.pipeline.data.rows import Row, answers_named
from logitbank.pipeline.data.task import origin_of
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.fill import Watch, fill
from logitbank.pipeline.scoring.passes import HitCounts, TeacherPass
from logitbank.pipeline.scoring.views import fill_views
from logitbank.pipeline.teachers.base import TeacherSpec
from logitbank.pipeline.teachers.own_encoder import AnyEncoderSpec

NOTE_VERSION = 1
log = logging.getLogger(__name__)


def adopt_rows(kind: type[Artifact], path: Path, rows: Sequence[Row], bank: Bank) -> None:
    """Bank what the output at `path` has of these rows. Its others may be another task's."""
    kind.adopt(path, bank, origin_of(rows), {key for row in rows for key in row.bank_keys})


def cache_scores(
    wanted: TeacherPass,
    out: Path,
    bank: Bank,
    workers: Workers | None = None,
    spellings: Mapping[str, str] | None = None,
    watch: Watch | None = None,
) -> HitCounts:
    """Write the teacher's scores to the store `out`. `spellings` has some answers' labels."""
    Store.require_room(out)
    spec, rows, labels, note = wanted.spec, wanted.rows, wanted.labels, bank.memo(out)
    said = [wanted.keys, [[row.answer, *row.also_accepted] for row in rows]]
    shortlist = [wanted.top, wanted.candidates and wanted.candidates.key]
    request = digest([spec.name, spec.recipe, said, list(labels), dict(spellings or {}), shortlist])
    bank.compact(bank.partition(wanted.fingerprint))
    if _is_current(out, note, request) and not (cells := wanted.banked(bank)).misses():
        return wanted.hits(cells)
    adopt_rows(Store, out, rows, bank)
    if spec.needs_check and wanted.banked(bank).misses():
        spec.check(rows, labels)
    tokens = _token_counts(spec, labels, bank) if spec.counts_tokens else {}
    cells, hits = fill(wanted, bank, workers, watch)
    about = {
        "teacher": spec.description,
        "fingerprint": wanted.fingerprint,
        "quantity": spec.quantity,
        "accuracy": teacher_accuracy(cells, rows, spec.quantity, spellings),
        "tokens": tokens,
    }
    write_store(out, cells, about)
    if bank.writable:
        write_sealed(note, {"store": Store(out).checksum, "of": request}, NOTE_VERSION)
    return hits


def cache_features(
    spec: TeacherSpec,
    rows: Sequence[Row],
    out: Path,
    bank: Bank,
    workers: Workers | None = None,
    questions: QuestionCells | None = None,
) -> HitCounts:
    """Write the features of the rows' images, and any `questions`, to the HDF5 file `out`."""
    Features.require_room(out)
    adopt_rows(Features, out, rows, bank)
    wanted = TeacherPass.of_images(spec, rows)
    cells, hits = fill(wanted, bank, workers)
    write_features(out, cells, spec.description, wanted.fingerprint, questions)
    return hits


def cache_views(
    specs: Sequence[AnyEncoderSpec],
    rows: Sequence[Row],
    files: Sequence[Path],
    bank: Bank,
    workers: Workers | None = None,
    questions: QuestionCells | None = None,
) -> list[HitCounts]:
    """`cache_features` for views of one encoder. The first file gets the `questions`."""
    if len(specs) == 1:
        return [cache_features(specs[0], rows, files[0], bank, workers, questions)]
    for file in files:
        Features.require_room(file)
        adopt_rows(Features, file, rows, bank)
    passes = [TeacherPass.of_images(spec, rows) for spec in specs]
    hits = [wanted.hits(wanted.banked(bank)) for wanted in passes]
    fill_views(specs, rows, bank, workers or Workers())
    for spec, file in zip(specs, files, strict=True):
        cache_features(spec, rows, file, bank, workers, None if spec.view else questions)
    return hits


def encode_questions(
    spec: TeacherSpec, rows: Sequence[Row], bank: Bank, workers: Workers | None = None
) -> QuestionCells:
    """The features of the rows' questions, for a features file."""
    wanted = TeacherPass.of_questions(spec, rows)
    cells, hits = fill(wanted, bank, workers)
    log.info("%s, features of %s", spec.name, hits.of_features("question"))
    return QuestionCells(cells, spec.description, wanted.fingerprint)


def teacher_accuracy(
    cells: Cells, rows: Sequence[Row], quantity: str, spellings: Mapping[str, str] | None = None
) -> float:
    """The share of rows whose best label is right. It is stored, as true answers are not."""
    names, right = answers_named(cells.labels, spellings), 0
    for block in row_blocks(len(rows), len(names)):
        values = cells.read(block.start, block.stop)
        best = values.argmin(1) if quantity == "loss" else values.argmax(1)
        guesses = zip(rows[block], (names[column] for column in best), strict=True)
        right += sum(row.truth_for(guess) == guess for row, guess in guesses)
    return right / len(rows)


def _is_current(out: Path, note: Path, request: str) -> bool:
    """Whether this bank wrote the store that is there, for the same request, and it is whole."""
    with suppress(LogitbankError):
        noted, store = read_sealed(note, NOTE_VERSION), Store(out)
        store.verify()
        return (noted["store"], noted["of"]) == (store.checksum, request)
    return False


def _token_counts(spec: TeacherSpec, labels: Sequence[str], bank: Bank) -> dict[str, int]:
    """Each label's number of tokens. An unusable label is found here, before any weight loads."""
    partition = bank.partition(spec.fingerprint)
    for miss in partition.select([TOKEN_COUNTS], labels).misses():
        keep_token_counts(spec.token_counts(miss.labels), partition)
    counts = partition.select([TOKEN_COUNTS], labels).read()[0]
    return dict(zip(labels, map(int, counts), strict=True))
