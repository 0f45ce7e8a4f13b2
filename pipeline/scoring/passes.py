"""A teacher pass: the cells that are wanted of one teacher, and the jobs that score them."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from operator import attrgetter
from typing import Self

import numpy as np

from logitbank.cache.bank import Bank
from logitbank.cache.features import LABELS, QUESTION_LABELS
from logitbank.cache.keys import digest, key_array
from logitbank.cache.selection import Misses, Selection
from logitbank.cache.shortlist import Shortlist
from logitbank.pipeline.data.candidates import Candidates
from logitbank.pipeline.data.rows import Row, by_frame, in_fixed_order, pieces
from logitbank.pipeline.data.task import origin_of
from logitbank.pipeline.data.text import counted
from logitbank.pipeline.runtime.processors import CORRECTIONS
from logitbank.pipeline.scoring.jobs import ScoringJob, whole_frames
from logitbank.pipeline.teachers.base import TeacherSpec

# A search's rounds have few nodes for each row, so a call has this many times the rows.
SEARCH_ROWS = 2


@dataclass(frozen=True)
class HitCounts:
    rows: int
    labels: int
    scored: int
    reused: int

    def __str__(self) -> str:
        asked = f"{counted(self.labels, 'answer')} for {counted(self.rows, 'row')}"
        return f"{asked}: {self.scored:,} scored, {self.reused:,} reused"

    def of_features(self, noun: str) -> str:
        """The same for an encoder's pass, whose rows are images or questions."""
        return f"{counted(self.rows, noun)}: {self.scored:,} encoded, {self.reused:,} reused"


@dataclass(frozen=True)
class TeacherPass:
    """The cells that are wanted of one teacher: its scores for these rows × labels."""

    spec: TeacherSpec
    rows: Sequence[Row]
    labels: Sequence[str]
    key_of: Callable[[Row], str] = attrgetter("key")
    unit: str = "answers"  # what its cells are, to the user
    # For a teacher that gives V: each row's best answers, or its candidates, and not them all.
    top: int | None = None
    candidates: Candidates | None = None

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
        return self.spec.fingerprint

    @cached_property
    def keys(self) -> list[str]:
        return list(map(self.key_of, self.rows))

    @property
    def shortlist(self) -> Shortlist | None:
        if not (candidates := self.candidates):
            return Shortlist(self.top) if self.top else None
        return Shortlist(self.top, lambda places: candidates.of([self.rows[n] for n in places]))

    def on(self, rows: Sequence[Row]) -> Self:
        return replace(self, rows=rows)

    def banked(self, bank: Bank) -> Selection:
        return bank.partition(self.fingerprint).select(self.keys, self.labels, self.shortlist)

    def carry_over(self, cells: Selection, bank: Bank) -> Selection:
        """What the bank holds, once it has reused the cells that no correction has moved.

        A teacher's corrections give it a new fingerprint, so those are copied from its old one.
        """
        spec = self.spec
        if not (CORRECTIONS in spec.recipe and cells.misses()):
            return cells
        recipe = {name: value for name, value in spec.recipe.items() if name != CORRECTIONS}
        lacking = {self.keys[n]: self.rows[n] for miss in cells.misses() for n in miss.positions}
        labels = {label for miss in cells.misses() for label in miss.labels}
        keys, shards = key_array(list(lacking)), bank.partition(digest(recipe)).shards()
        shards = [s for s in shards if labels & set(s.labels) and np.isin(s.keys, keys).any()]
        if not (shards and (unmoved := spec.unmoved())):
            return cells
        is_unmoved = cache(lambda key: key in lacking and unmoved.row(lacking[key]))
        partition, source = bank.partition(self.fingerprint), origin_of(self.rows)
        for shard in shards:
            # What a sparse shard says of the cells that it leaves out holds for all its labels.
            wanted = shard.labels if shard.is_sparse else labels.intersection(shard.labels)
            columns = [n for n, s in enumerate(shard.labels) if s in wanted and unmoved.answer(s)]
            if not columns or (shard.is_sparse and len(columns) < len(wanted)):
                continue
            if len(rows := np.flatnonzero([is_unmoved(key.decode()) for key in shard.keys])):
                partition.add(
                    [key.decode() for key in shard.keys[rows]],
                    [shard.labels[n] for n in columns],
                    shard.cells(rows) if shard.is_sparse else shard.rows(rows)[:, columns],
                    source,
                    scored_with=shard.software,
                )
        return self.banked(bank)

    def hits(self, cells: Selection) -> HitCounts:
        """How many cells must be scored and how many are reused, if the bank holds `cells`."""
        missing = sum(miss.cells for miss in cells.misses())
        return HitCounts(len(self.rows), len(self.labels), missing, cells.cell_count() - missing)


def jobs_for(
    blank: ScoringJob, wanted: TeacherPass, cells: Selection, on_gpu: bool
) -> Iterator[ScoringJob]:
    """Copies of `blank`, with the rows and answers that between them make up what `cells` lacks.

    They come in the order of the frames' keys, so the first rows are finished first.
    """
    size, factor = wanted.spec.call_size, SEARCH_ROWS if wanted.top else 1

    def jobs(miss: Misses, answers: Sequence[str]) -> Iterator[ScoringJob]:
        position = {wanted.rows[n]: n for n in miss.positions}
        # The last bits of a score depend on its batch, so batches must not depend on row order.
        lacking = in_fixed_order(position)
        cells_a_row = math.ceil(miss.cells / len(lacking))
        at_once = factor * size.rows_for(min(len(answers), cells_a_row), on_gpu)
        for rows in whole_frames(lacking, at_once, size.frame_rows):
            job = replace(blank, rows=rows, answers=answers)
            if miss.is_ragged:
                known = cells.known(np.array([position[row] for row in rows]), tuple(answers))
                job = replace(job, known=known)
            if job.cell_count:
                yield job

    # A search must have all the answers before it.
    streams = (
        jobs(miss, answers)
        for miss in cells.misses()
        for answers in ([miss.labels] if wanted.shortlist else pieces(miss.labels, size.answers))
    )
    return heapq.merge(*streams, key=lambda job: (job.rows[0].image_key, job.rows[0].key))
