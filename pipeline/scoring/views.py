"""Encoding an image and its augmented views in one pass, so that its file is decoded only once."""

import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, cast

from logitbank.cache.bank import Bank
from logitbank.cache.features import LABELS
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row, in_fixed_order, pieces
from logitbank.pipeline.data.task import origin_of
from logitbank.pipeline.runtime.progress import progress
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.fill import Agreement, claiming, looking_ahead
from logitbank.pipeline.scoring.jobs import ScoringJob, ShardWriter, has_gpu, score_job, unload
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.teachers.base import Teacher, TeacherSpec
from logitbank.pipeline.teachers.own_encoder import AnyEncoderSpec


@dataclass(frozen=True)
class _AllViews(TeacherSpec):
    """Views of one encoder, as a teacher that gives a column of cells for each."""

    specs: Sequence[AnyEncoderSpec]

    @property
    def name(self) -> str:
        return self.specs[0].name

    @property
    def recipe(self) -> dict[str, Any]:
        return {"kind": "views", "of": [spec.recipe for spec in self.specs]}

    def load(self) -> Teacher:
        encoder = self.specs[0].load()
        encoder.resizer.views = [spec.view for spec in self.specs]
        return encoder


def fill_views(
    specs: Sequence[AnyEncoderSpec], rows: Sequence[Row], bank: Bank, workers: Workers
) -> None:
    """Bank the images that several of these views all lack. Each view's own pass does the rest."""
    passes = [TeacherPass.of_images(spec, rows) for spec in specs]
    with claiming(passes[0], bank), ExitStack() as stack:
        lacking = {n: missed for n, p in enumerate(passes) if (missed := _lacking(p, bank))}
        if len(lacking) < 2 or not (frames := in_fixed_order(set.intersection(*lacking.values()))):
            return
        bank.require_writable()
        blank = ScoringJob(uuid.uuid4().hex, _AllViews([specs[n] for n in lacking]), (), LABELS)
        stack.callback(workers.everywhere, unload, blank.load_id)

        @cache
        def scored(some: tuple[Row, ...]) -> Values:
            ((_, found),) = workers.map(score_job, [replace(blank, rows=some)])
            return cast(Values, found.cells)

        def of_view(column: int, some: Sequence[Row], _: Sequence[str]) -> Values:
            return scored(tuple(some))[:, [column]]

        writers = []
        for column, wanted in enumerate(passes[n] for n in lacking):
            spec, partition = wanted.spec, bank.partition(wanted.fingerprint)
            agreement = Agreement(spec, bank, partition, partial(of_view, column), spec.name)
            agreement.require(wanted.banked(bank), wanted.rows)
            writer = ShardWriter(bank, wanted.fingerprint, origin_of(rows))
            writers.append(stack.enter_context(writer))
        size = specs[0].call_size.rows_for(1, all(workers.everywhere(has_gpu)))
        jobs = (replace(blank, rows=some) for some in pieces(frames, size))
        done = stack.enter_context(progress(blank.spec.name, len(frames), "images"))
        for job, found in workers.map(score_job, looking_ahead(jobs, workers)):
            keys, seconds = [row.image_key for row in job.rows], found.seconds / len(writers)
            for column, writer in enumerate(writers):
                writer.add(keys, LABELS, cast(Values, found.cells)[:, [column]], seconds)
            done(len(keys))


def _lacking(wanted: TeacherPass, bank: Bank) -> set[Row]:
    return {wanted.rows[n] for miss in wanted.banked(bank).misses() for n in miss.positions}
