"""Scoring the cells that the bank lacks, and no others."""

import itertools
import logging
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import cast

import numpy as np

from logitbank.cache.bank import Bank
from logitbank.cache.keys import bytes_digest, digest, key_array
from logitbank.cache.selection import Selection
from logitbank.cache.sparse import SparseCells
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.task import origin, origin_of
from logitbank.pipeline.runtime.progress import progress
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.agreement import PROBED_LABELS, Agreement
from logitbank.pipeline.scoring.jobs import Scored, ScoringJob, has_gpu, score_job, unload
from logitbank.pipeline.scoring.passes import HitCounts, TeacherPass, jobs_for
from logitbank.pipeline.scoring.shard_writer import ShardWriter
from logitbank.pipeline.scoring.tower_reuse import TowerKeeper, fast_vlm_of, with_banked_tower

log = logging.getLogger(__name__)


def fill(
    wanted: TeacherPass, bank: Bank, workers: Workers | None = None
) -> tuple[Selection, HitCounts]:
    """The wanted cells. The teacher is loaded only if the bank lacks some."""
    note_origins(bank, wanted.rows)
    rows_digest = bytes_digest(np.unique(key_array(wanted.keys)).tobytes())
    with bank.claim(digest([wanted.fingerprint, rows_digest])):
        bank.compact(bank.partition(wanted.fingerprint))
        hits = wanted.hits(cells := wanted.carry_over(wanted.banked(bank), bank))
        if hits.scored:
            bank.require_writable()
            _score_misses(wanted, cells, bank, workers or Workers())
            cells = wanted.banked(bank)
    return cells, hits


def _score_misses(wanted: TeacherPass, cells: Selection, bank: Bank, workers: Workers) -> None:
    # What the jobs of this pass have in common.
    blank = ScoringJob(uuid.uuid4().hex, with_banked_tower(wanted.spec, bank), (), ())
    vlm, source, name = fast_vlm_of(wanted.spec), origin_of(wanted.rows), wanted.spec.name
    on_gpu = all(workers.everywhere(has_gpu))
    if not workers.in_process:
        log.info("Loading %s on %s", name, workers.devices())
    with ExitStack() as stack:
        stack.callback(workers.everywhere, unload, blank.load_id)
        tower = stack.enter_context(TowerKeeper(vlm, bank, source)) if vlm else None
        _agreement(wanted, bank, workers, blank).require(cells, wanted.rows)
        writer = stack.enter_context(ShardWriter(bank, wanted.fingerprint, source))
        done = stack.enter_context(progress(name, wanted.hits(cells).scored, "cells"))
        jobs: Iterator[ScoringJob] = (
            replace(job, gives_images=bool(tower and tower.has_room))
            for miss in cells.misses()
            for job in jobs_for(blank, wanted, cells, miss, on_gpu)
        )
        # On a cluster, the next job may go to another worker.
        if workers.in_process:
            jobs = _looking_ahead(jobs)
        for job, found in workers.map(score_job, jobs):
            keys = list(map(wanted.key_of, job.rows))
            writer.add(keys, job.answers, _to_keep(job, found, wanted), found.seconds)
            if tower:
                tower.keep(found.images)
            done(job.cell_count)


def _agreement(wanted: TeacherPass, bank: Bank, workers: Workers, blank: ScoringJob) -> Agreement:
    spec, vlm, tower = wanted.spec, fast_vlm_of(wanted.spec), None

    @cache
    def scored(rows: tuple[Row, ...], labels: tuple[str, ...]) -> Scored:
        job = replace(blank, rows=rows, answers=labels, gives_images=bool(vlm))
        ((_, found),) = workers.map(score_job, [job])
        return found

    def cells(rows: Sequence[Row], labels: Sequence[str]) -> Values:
        return cast(Values, scored(tuple(rows), tuple(labels)).cells)

    def image(rows: Sequence[Row], _: Sequence[str]) -> Values:
        found = scored(tuple(rows), tuple(wanted.labels[:PROBED_LABELS]))
        return found.images[rows[0].image_key][None, None]

    if vlm:
        partition = bank.partition(vlm.vision_fingerprint)
        tower = Agreement(vlm, bank, partition, image, f"{vlm.name} (vision tower)")
    return Agreement(spec, bank, bank.partition(wanted.fingerprint), cells, spec.name, tower)


def _to_keep(job: ScoringJob, found: Scored, wanted: TeacherPass) -> Values | SparseCells:
    """Rows that are now whole are kept whole, which is quicker to look up."""
    if not (job.known and isinstance(found.cells, SparseCells)) or wanted.shortlist:
        return found.cells
    return np.where(job.known.lacking, found.cells.spread(len(job.answers), 0), job.known.values)


def note_origins(bank: Bank, rows: Iterable[Row]) -> None:
    """Tell the bank where these rows' images come from, before it keeps anything made of them."""
    images: dict[tuple[Path, str], set[str]] = {}
    for row in rows:
        images.setdefault((row.folder, row.split), set()).add(row.image_key)
    for source, keys in images.items():
        bank.note_origin(origin(*source), keys)


def _looking_ahead(jobs: Iterator[ScoringJob]) -> Iterator[ScoringJob]:
    for job, following in itertools.pairwise(itertools.chain(jobs, [None])):
        if job:
            yield replace(job, upcoming=following.rows if following else ())
