"""Scoring the cells that the bank lacks, and no others."""

import itertools
import logging
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast

import numpy as np

from logitbank.cache.bank import Bank
from logitbank.cache.features import LABELS, QUESTION_LABELS
from logitbank.cache.keys import bytes_digest, digest, key_array
from logitbank.cache.partition import Partition
from logitbank.cache.selection import Misses, Selection
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row, by_frame, in_fixed_order, pieces
from logitbank.pipeline.data.task import origin, origin_of
from logitbank.pipeline.runtime.progress import progress
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.agreement import Agreement
from logitbank.pipeline.scoring.image_embeddings import BankedEmbeddings
from logitbank.pipeline.scoring.jobs import (
    HalvingTeacher,
    ScoringJob,
    has_gpu,
    loaded,
    score_job,
    unload,
    whole_frames,
)
from logitbank.pipeline.scoring.shard_writer import ShardWriter
from logitbank.pipeline.teachers.base import TeacherSpec
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.teachers.vlm_states import StatesSpec, WholeTowerSpec

if TYPE_CHECKING:
    from logitbank.pipeline.teachers.state_readers import StateCells

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HitCounts:
    rows: int
    labels: int
    scored: int
    reused: int

    def __str__(self) -> str:
        return (
            f"{self.rows:,} rows × {self.labels:,}: {self.scored:,} scored, {self.reused:,} reused"
        )


@dataclass(frozen=True)
class TeacherPass:
    """The cells that are wanted of one teacher: its scores for these rows × labels."""

    spec: TeacherSpec
    rows: Sequence[Row]
    labels: Sequence[str]
    key_of: Callable[[Row], str] = attrgetter("key")
    unit: str = "cells"

    @classmethod
    def of_images(cls, encoder: TeacherSpec, rows: Sequence[Row]) -> Self:
        """An encoder's features of the rows' images, each image once."""
        images = [frame[0] for frame in by_frame(rows)]
        return cls(encoder, images, LABELS, attrgetter("image_key"), "images")

    @classmethod
    def of_questions(cls, encoder: TeacherSpec, rows: Sequence[Row]) -> Self:
        """A text encoder's features of the rows' questions, each question once."""
        asked = list({row.question: row for row in in_fixed_order(rows)}.values())
        return cls(encoder, asked, QUESTION_LABELS, attrgetter("question_key"), "questions")

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.spec.recipe)

    @cached_property
    def keys(self) -> list[str]:
        return list(map(self.key_of, self.rows))

    def banked(self, bank: Bank) -> Selection:
        return bank.partition(self.fingerprint).select(self.keys, self.labels)

    def hits(self, misses: Sequence[Misses] = ()) -> HitCounts:
        missing = sum(len(miss.positions) * len(miss.labels) for miss in misses)
        # Rows that repeat each other have one cell between them, which is no sign of a cache.
        cells = len(set(self.keys)) * len(self.labels)
        return HitCounts(len(self.rows), len(self.labels), missing, cells - missing)


def fill(
    wanted: TeacherPass, bank: Bank, workers: Workers | None = None
) -> tuple[Selection, HitCounts]:
    """The wanted cells. The teacher is loaded only if the bank lacks some."""
    partition = bank.partition(wanted.fingerprint)
    note_origins(bank, wanted.rows)
    rows_digest = bytes_digest(np.unique(key_array(wanted.keys)).tobytes())
    with bank.claim(digest([wanted.fingerprint, rows_digest])):
        cells = partition.select(wanted.keys, wanted.labels)
        if misses := cells.misses():
            bank.require_writable()
            _score_misses(wanted, cells, bank, partition, workers or Workers())
            cells = partition.select(wanted.keys, wanted.labels)
    return cells, wanted.hits(misses)


def _score_misses(
    wanted: TeacherPass, cells: Selection, bank: Bank, partition: Partition, workers: Workers
) -> None:
    spec, misses, load_id = wanted.spec, cells.misses(), uuid.uuid4().hex
    if isinstance(spec, VlmSpec):
        spec = replace(spec, embeddings=BankedEmbeddings(spec, bank))
    elif isinstance(spec, StatesSpec):
        lacking = in_fixed_order(wanted.rows[n] for miss in misses for n in miss.positions)
        _bank_tower(spec.vlm, lacking, bank, workers)
        spec = replace(spec, vlm=replace(spec.vlm, embeddings=BankedEmbeddings(spec.vlm, bank)))
    jobs = _jobs(load_id, spec, wanted.rows, misses, on_gpu=all(workers.everywhere(has_gpu)))
    # On a cluster, the next job may go to another worker.
    if workers.in_process:
        jobs = _looking_ahead(jobs)
    else:
        log.info("Loading %s on %s", spec.name, workers.devices())
    try:
        agreement = Agreement(spec, bank, partition, partial(_score, workers, load_id, spec))
        agreement.require(cells, wanted.rows)
        with (
            ShardWriter(partition, origin_of(wanted.rows)) as writer,
            progress(spec.name, wanted.hits(misses).scored, "cells") as done,
        ):
            for job, values in workers.map(score_job, jobs):
                writer.add(list(map(wanted.key_of, job.rows)), job.answers, values)
                done(len(job.rows) * len(job.answers))
    finally:
        workers.everywhere(unload, load_id)


def _bank_tower(vlm: VlmSpec, rows: Sequence[Row], bank: Bank, workers: Workers) -> None:
    """So that the tower runs once for an image, however many passes of the VLM follow."""
    embeddings, spec, load_id = BankedEmbeddings(vlm, bank), WholeTowerSpec(vlm), uuid.uuid4().hex
    if not (lacking := embeddings.lacking(rows)):
        return

    def embed(frames: Sequence[Row]) -> Iterator[tuple[Row, Values]]:
        size = spec.call_size.rows_for(1, on_gpu=all(workers.everywhere(has_gpu)))
        jobs = (ScoringJob(load_id, spec, some, LABELS) for some in pieces(frames, size))
        for job, levels in workers.map(_tower_output, jobs):
            yield from zip(job.rows, levels, strict=True)

    partition = bank.partition(vlm.vision_fingerprint)
    try:
        Agreement(spec, bank, partition, partial(_score, workers, load_id, spec)).probe(LABELS)
        embeddings.add(lacking, embed)
    finally:
        workers.everywhere(unload, load_id)


def _tower_output(job: ScoringJob) -> list[Values]:
    """Not as one array of cells, since each image may have a shape of its own."""
    with loaded(job.load_id, lambda: HalvingTeacher(job.spec.load())) as halving:
        return cast("StateCells", halving.teacher).each(job.rows)


def note_origins(bank: Bank, rows: Iterable[Row]) -> None:
    """Tell the bank where these rows' images come from, before it keeps anything made of them."""
    images: dict[tuple[Path, str], set[str]] = {}
    for row in rows:
        images.setdefault((row.folder, row.split), set()).add(row.image_key)
    for source, keys in images.items():
        bank.note_origin(origin(*source), keys)


def _score(
    workers: Workers, load_id: str, spec: TeacherSpec, rows: Sequence[Row], labels: Sequence[str]
) -> Values:
    ((_, values),) = workers.map(score_job, [ScoringJob(load_id, spec, rows, labels)])
    return values


def _jobs(
    load_id: str, spec: TeacherSpec, rows: Sequence[Row], misses: Sequence[Misses], on_gpu: bool
) -> Iterator[ScoringJob]:
    size = spec.call_size
    for miss in misses:
        # The last bits of a score depend on its batch, so batches must not depend on row order.
        lacking = in_fixed_order(rows[n] for n in miss.positions)
        for answers in pieces(miss.labels, size.answers):
            at_once = size.rows_for(len(answers), on_gpu)
            for group in whole_frames(lacking, at_once, size.frame_rows):
                yield ScoringJob(load_id, spec, group, answers)


def _looking_ahead(jobs: Iterator[ScoringJob]) -> Iterator[ScoringJob]:
    for job, following in itertools.pairwise(itertools.chain(jobs, [None])):
        if job:
            yield replace(job, upcoming=following.rows if following else ())
