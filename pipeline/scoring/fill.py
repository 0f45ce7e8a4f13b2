"""Scoring the cells that the bank lacks, once the teacher agrees with those that it has.

A fingerprint cannot see a new release of torch or transformers that moves the scores.
"""

import io
import itertools
import logging
import math
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import cast

import numpy as np

from logitbank.cache.bank import PROBE, Bank
from logitbank.cache.errors import LogitbankError, OwnCodeError
from logitbank.cache.features import LABELS
from logitbank.cache.files import write_bytes
from logitbank.cache.keys import KEY_LENGTH, bytes_digest, digest, key_array
from logitbank.cache.partition import Partition
from logitbank.cache.selection import Selection
from logitbank.cache.shortlist import SparseCells
from logitbank.cache.software import in_words, software
from logitbank.cache.values import Values
from logitbank.pipeline.data.images.stills import drawn_image
from logitbank.pipeline.data.rows import Row, by_frame
from logitbank.pipeline.data.task import origin, origin_of
from logitbank.pipeline.runtime.progress import progress
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.jobs import (
    Scored,
    ScoringJob,
    ShardWriter,
    has_gpu,
    score_job,
    unload,
)
from logitbank.pipeline.scoring.passes import HitCounts, TeacherPass, jobs_for
from logitbank.pipeline.scoring.tower import TowerWriter, room_for, with_banked_tower
from logitbank.pipeline.teachers.base import TeacherSpec

PROBED_ROWS, PROBED_LABELS = 2, 4
# The cells of a drawn image, which are there to compare with when old tasks' images are not.
PROBE_KEY = digest("probe")
Scorer = Callable[[Sequence[Row], Sequence[str]], Values]
# It is told of each finished job and its seconds, and returns whether the pass is to stop there.
Watch = Callable[[ScoringJob, float], bool]
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Agreement:
    """The check that a loaded teacher still gives the values that the bank has of it."""

    spec: TeacherSpec
    bank: Bank
    partition: Partition
    score: Scorer
    name: str
    # The same check of its vision tower, whose banked output may come from another teacher's pass.
    tower: "Agreement | None" = None

    def require(self, cells: Selection, rows: Sequence[Row]) -> None:
        """Raise unless the teacher agrees with `cells`, which the bank holds of `rows`."""
        if self.tower:
            self.tower.probe(LABELS)
        positions, labels = cells.banked()
        if labels and math.isfinite(self.spec.tolerance):
            keys = {rows[n]: cells.keys[n] for n in positions[: PROBED_ROWS * 16]}
            sample = by_frame(keys)[0][:PROBED_ROWS]
            self._compare(sample, [keys[row] for row in sample], labels[:PROBED_LABELS])
        if self.spec.reads_images:
            self.probe(cells.labels[:PROBED_LABELS])

    def probe(self, labels: Sequence[str]) -> None:
        """Compare the drawn image's cells, or bank them if this is the first time."""
        row, key = _probe_row(self.bank), key_array([PROBE_KEY])
        for shard in self.partition.shards():
            if (shard.keys == key).any():
                return self._compare([row], [PROBE_KEY], shard.labels)
        # A teacher of the user's own may not take a question that is not its task's.
        try:
            values = self.score([row], labels)
        except OwnCodeError:
            return
        self.partition.add([PROBE_KEY], labels, values, origin="")

    def _compare(self, rows: Sequence[Row], keys: Sequence[str], labels: Sequence[str]) -> None:
        banked = self.partition.select(keys, labels)
        difference = float(np.abs(self.score(rows, labels) - banked.read()).mean())
        if difference > self.spec.tolerance:
            then = "; ".join(map(in_words, banked.software())) or "releases that are not recorded"
            raise LogitbankError(
                f"{self.name} no longer gives the values that are in the bank: a few that "
                f"were made again differ by {difference:.3g} on average, so old and new cannot be "
                f"mixed. They were made with {then}, and this is {in_words(software())}. Install "
                f"the earlier releases. To make all of them again instead, delete "
                f"{self.partition.folder} and the stores or features that were published from it."
            )


def _probe_row(bank: Bank) -> Row:
    """A row that shows the drawn image, whose file is in the bank for every worker to read."""
    content = io.BytesIO()
    drawn_image().save(content, "PPM")
    file = bank.root / PROBE
    if not file.exists() or file.read_bytes() != content.getvalue():
        write_bytes(file, content.getvalue())
    return Row(bank.root, PROBE, bytes_digest(content.getvalue())[:KEY_LENGTH], "What is shown?")


def fill(
    wanted: TeacherPass, bank: Bank, workers: Workers | None = None, watch: Watch | None = None
) -> tuple[Selection, HitCounts]:
    """The wanted cells, and their counts. The teacher is loaded only if the bank lacks some."""
    with claiming(wanted, bank):
        bank.compact(bank.partition(wanted.fingerprint))
        hits = wanted.hits(cells := wanted.carry_over(wanted.banked(bank), bank))
        if hits.scored:
            bank.require_writable()
            _score_misses(wanted, cells, hits.scored, bank, workers or Workers(), watch)
            cells = wanted.banked(bank)
    return cells, hits


def claiming(wanted: TeacherPass, bank: Bank) -> AbstractContextManager[object]:
    """Note where the pass's images come from, and have any other process wait for its cells."""
    note_origins(bank, wanted.rows)
    rows_digest = bytes_digest(np.unique(key_array(wanted.keys)).tobytes())
    return bank.claim(digest([wanted.fingerprint, rows_digest]))


def _score_misses(
    wanted: TeacherPass,
    cells: Selection,
    count: int,
    bank: Bank,
    workers: Workers,
    watch: Watch | None,
) -> None:
    # What the jobs of this pass have in common.
    blank = ScoringJob(uuid.uuid4().hex, with_banked_tower(wanted.spec, bank), (), ())
    tower, source, name = wanted.spec.tower, origin_of(wanted.rows), wanted.spec.name
    on_gpu = all(workers.everywhere(has_gpu))
    if not workers.in_process:
        log.info("Loading %s on %s", name, workers.devices())
    with ExitStack() as stack:
        stack.callback(workers.everywhere, unload, blank.load_id)
        keeper = None
        if tower:
            room = room_for(tower.fingerprint, bank)
            keeper = stack.enter_context(TowerWriter(bank, tower.fingerprint, source, room))
        _agreement(wanted, bank, workers, blank).require(cells, wanted.rows)
        writer = stack.enter_context(ShardWriter(bank, wanted.fingerprint, source))
        done = stack.enter_context(progress(name, count, wanted.unit))
        jobs = (
            replace(job, gives_images=bool(keeper and keeper.has_room))
            for job in jobs_for(blank, wanted, cells, on_gpu)
        )
        for job, found in workers.map(score_job, looking_ahead(jobs, workers)):
            keys = list(map(wanted.key_of, job.rows))
            writer.add(keys, job.answers, _to_keep(job, found, wanted), found.seconds)
            if keeper:
                # The time of the cells that they were made for includes theirs.
                keeper.add(found.images, seconds=0)
            done(job.cell_count)
            if watch and watch(job, found.seconds):
                break


def _agreement(wanted: TeacherPass, bank: Bank, workers: Workers, blank: ScoringJob) -> Agreement:
    spec, tower, of_tower = wanted.spec, wanted.spec.tower, None

    @cache
    def scored(rows: tuple[Row, ...], labels: tuple[str, ...]) -> Scored:
        job = replace(blank, rows=rows, answers=labels, gives_images=bool(tower))
        ((_, found),) = workers.map(score_job, [job])
        return found

    def cells(rows: Sequence[Row], labels: Sequence[str]) -> Values:
        return cast(Values, scored(tuple(rows), tuple(labels)).cells)

    def image(rows: Sequence[Row], _: Sequence[str]) -> Values:
        found = scored(tuple(rows), tuple(wanted.labels[:PROBED_LABELS]))
        return found.images[rows[0].image_key][None, None]

    if tower:
        of_tower = Agreement(spec, bank, bank.partition(tower.fingerprint), image, tower.name)
    return Agreement(spec, bank, bank.partition(wanted.fingerprint), cells, spec.name, of_tower)


def _to_keep(job: ScoringJob, found: Scored, wanted: TeacherPass) -> Values | SparseCells:
    """The job's cells to bank. Rows that are now whole go in whole, as that is quicker to read."""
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


def looking_ahead(jobs: Iterator[ScoringJob], workers: Workers) -> Iterator[ScoringJob]:
    """Tell each job the next one's rows, except on a cluster, where another worker may get them."""
    if not workers.in_process:
        yield from jobs
        return
    for job, following in itertools.pairwise(itertools.chain(jobs, [None])):
        if job:
            yield replace(job, upcoming=following.rows if following else ())
