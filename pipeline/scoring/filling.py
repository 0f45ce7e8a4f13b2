"""Scoring the cells that the bank lacks, and no others."""

import itertools
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Self

import numpy as np

from logitbank.cache.bank import Bank
from logitbank.cache.keys import bytes_digest, digest, key_array
from logitbank.cache.partition import Partition
from logitbank.cache.selection import Misses, Selection
from logitbank.cache.shard import Values
from logitbank.pipeline.data.rows import Row, in_fixed_order, pieces
from logitbank.pipeline.data.task import origin as origin_at
from logitbank.pipeline.runtime.progress import progress
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.agreement import Agreement
from logitbank.pipeline.scoring.jobs import ScoringJob, has_gpu, score_job, unload, whole_frames
from logitbank.pipeline.teachers.base import TeacherSpec

# What a crash can lose, beyond the jobs that are running.
SAVE_EVERY_SECONDS = 10.0
SHARD_VALUES = 2**20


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


class ShardWriter:
    """Gathers finished jobs into shards, and saves what it holds however the run ends."""

    def __init__(self, partition: Partition, origin: str) -> None:
        self._partition, self._origin = partition, origin
        self._held: dict[tuple[str, ...], tuple[list[str], list[Values]]] = {}
        self._size, self._saved = 0, time.monotonic()

    def add(self, keys: list[str], labels: Sequence[str], values: Values) -> None:
        held_keys, held_values = self._held.get(tuple(labels), ([], []))
        # One assignment, so that Ctrl-C cannot leave keys without their values.
        self._held[tuple(labels)] = held_keys + keys, [*held_values, values]
        self._size += values.size
        if self._size >= SHARD_VALUES or time.monotonic() - self._saved >= SAVE_EVERY_SECONDS:
            self._save()

    def _save(self) -> None:
        seconds_a_value = (time.monotonic() - self._saved) / max(1, self._size)
        for labels, (keys, parts) in list(self._held.items()):
            values = np.concatenate(parts)
            self._partition.add(keys, labels, values, self._origin, seconds_a_value * values.size)
            del self._held[labels]
        self._size, self._saved = 0, time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._save()


def fill(
    bank: Bank,
    spec: TeacherSpec,
    rows: Sequence[Row],
    labels: Sequence[str],
    origin: str,
    workers: Workers,
    key_of: Callable[[Row], str] = attrgetter("key"),
) -> tuple[Selection, HitCounts]:
    """The teacher's cells for these rows and labels. It is loaded only if some are missing."""
    fingerprint = digest(spec.recipe)
    partition, keys = bank.partition(fingerprint), [key_of(row) for row in rows]
    note_origins(bank, rows)
    with bank.claim(digest([fingerprint, bytes_digest(np.unique(key_array(keys)).tobytes())])):
        cells = partition.select(keys, labels)
        misses = cells.misses()
        missing = sum(len(miss.positions) * len(miss.labels) for miss in misses)
        if missing:
            bank.require_writable()
            run, on_gpu = uuid.uuid4().hex, all(workers.everywhere(has_gpu))
            jobs = _jobs(run, spec, rows, misses, on_gpu)
            # On a cluster, the next job may go to another worker.
            jobs = _looking_ahead(jobs) if workers.in_process else jobs
            try:
                Agreement(spec, bank, partition, partial(_score, workers, run, spec)).require(
                    cells, rows
                )
                with (
                    ShardWriter(partition, origin) as writer,
                    progress(spec.name, missing, "cells") as done,
                ):
                    for job, values in workers.map(score_job, jobs):
                        writer.add([key_of(row) for row in job.rows], job.answers, values)
                        done(len(job.rows) * len(job.answers))
            finally:
                workers.everywhere(unload, run)
            cells = partition.select(keys, labels)
    return cells, HitCounts(len(rows), len(labels), missing, len(rows) * len(labels) - missing)


def note_origins(bank: Bank, rows: Iterable[Row]) -> None:
    """Tell the bank where these rows' images come from, before it keeps anything made of them."""
    images: dict[tuple[Path, str], set[str]] = {}
    for row in rows:
        images.setdefault((row.folder, row.split), set()).add(row.image_key)
    for source, keys in images.items():
        bank.note_origin(origin_at(*source), keys)


def _score(
    workers: Workers, run: str, spec: TeacherSpec, rows: Sequence[Row], labels: Sequence[str]
) -> Values:
    ((_, values),) = workers.map(score_job, [ScoringJob(run, spec, rows, labels)])
    return values


def _jobs(
    run: str, spec: TeacherSpec, rows: Sequence[Row], misses: Sequence[Misses], on_gpu: bool
) -> Iterator[ScoringJob]:
    size = spec.call_size
    for miss in misses:
        # The last bits of a score depend on its batch, so batches must not depend on row order.
        lacking = in_fixed_order(rows[n] for n in miss.positions)
        for answers in pieces(miss.labels, size.answers):
            for group in whole_frames(
                lacking, size.rows_for(len(answers), on_gpu), size.frame_rows
            ):
                yield ScoringJob(run, spec, group, answers)


def _looking_ahead(jobs: Iterator[ScoringJob]) -> Iterator[ScoringJob]:
    for job, following in itertools.pairwise(itertools.chain(jobs, [None])):
        if job:
            yield replace(job, upcoming=following.rows if following else ())
