"""The stage `cache-teacher`: the past students' logits on the training rows."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from logitbank.cache.errors import DamageError
from logitbank.cache.files import remove
from logitbank.cache.store import Store
from logitbank.pipeline.data.task import origin_of
from logitbank.pipeline.scoring.estimate import Estimate, Planner
from logitbank.pipeline.scoring.passes import HitCounts
from logitbank.stages.continual.runs import builder_of, learner_of
from logitbank.stages.continual.step import StepStage, images_of
from logitbank.stages.project.stage import BankingStage, Usage

log = logging.getLogger(__name__)


class CacheTeacher(StepStage, BankingStage):
    command, computes = "cache-teacher", ("inference",)
    runs_methods = True
    params = ("methods", "seeds", "options")

    def deps(self) -> list[Path]:
        step, models = self.step, [earlier.models for earlier in self.step.earlier]
        return [step.rows_folder("train"), step.features("train").parent, *models]

    def writes(self) -> list[Path]:
        return [self.step.past_stores]

    def run(self) -> None:
        step, builder, hits = self.step, builder_of(self.step), dict[Path, HitCounts]()
        if step.origin_of_output(step.past_stores, "train") != origin_of(builder.rows):
            remove(step.past_stores)
        for method, seed in self.project.runs:
            hits |= builder.cache_past_students(learner_of(step, method, seed), self.project.bank)
        step.finish_output("train", step.past_stores, images_of(builder.rows), hits)
        self.hits = list(hits.values())
        for store, counts in hits.items():
            log.info("Wrote %s, with %s", store, counts)

    def plan(self, planner: Planner) -> Iterable[Estimate]:
        """Nothing: a student's pass takes seconds, and cannot be counted before training."""
        return ()

    def keep(self, usage: Usage) -> None:
        for path in self.step.past_stores.rglob("*.zarr"):
            with suppress(DamageError):
                usage.whole.add(Store(path).fingerprint)
