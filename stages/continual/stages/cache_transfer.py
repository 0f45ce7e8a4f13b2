"""The stage `cache-transfer`: the student's features and teachers' scores of the transfer rows."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.store import Store
from logitbank.pipeline.data.rows import SPLITS
from logitbank.pipeline.data.text import counted
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.methods import METHODS
from logitbank.pipeline.runtime import hub
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.estimate import Estimate, Planner
from logitbank.pipeline.scoring.passes import HitCounts
from logitbank.pipeline.settings import TransferSettings
from logitbank.pipeline.training.targets import mixture
from logitbank.pipeline.weights import shares_by_accuracy
from logitbank.stages.continual.stages.cache_features import require_unlabelled_features
from logitbank.stages.continual.stages.teacher_stage import TEACHING, TeacherStage
from logitbank.stages.continual.step import Step, images_of
from logitbank.stages.continual.teachers import ListedTeacher, transfer_teachers_of
from logitbank.stages.project.layout import INPUTS
from logitbank.stages.project.stage import Usage

log = logging.getLogger(__name__)


class CacheTransfer(TeacherStage):
    """Its settings reach it by its stamp, as params.yaml need not have the section."""

    command, computes = (
        "cache-transfer",
        ("transfer-rows", "encoding", "views", "text-encoding", *TEACHING),
    )

    def named(self, step: Step) -> Sequence[ListedTeacher]:
        return transfer_teachers_of(step)

    @property
    def is_needed(self) -> bool:
        return "teachers" in self.project.transfer_sources

    def deps(self) -> list[Path]:
        return [self._stamp, *map(self.step.rows_folder, SPLITS)]

    def writes(self) -> list[Path]:
        return [self.step.transfer_features.parent, self.step.transfer_file]

    def stamps(self) -> dict[Path, object]:
        step, project, stamp = self.step.foreseen, self.project, list[object]()
        if project.transfer_sources:
            require_unlabelled_features(step)
            settings = project.params.transfer_settings
            stamp = [settings.questions_per_frame, project.encoders().recipes(step.task_folder)]
            stamp += ["training rows"] if settings.training_rows else []
            stamp += [
                [self.stamp_of(teacher), teacher.answers()] for teacher in self.teachers(step)
            ]
        return super().stamps() | {self._stamp: stamp}

    def run(self) -> None:
        step, project, hits = self.step, self.project, dict[Path, HitCounts]()
        rows = step.transfer_rows if project.transfer_sources else []
        features, teachers = step.transfer_features, self.teachers(step)
        if project.transfer_sources:
            step.require_prepared()
            self._announce(len(rows))
        self.adopt()
        with project.workers() as workers:
            files = project.encoders().write(rows, features, project.bank, workers) if rows else []
            for teacher in teachers:
                hits |= self.publish(teacher, workers)
            is_validated = any(teacher.paths.validation in hits for teacher in teachers)
            used = step.rows_with_unlabelled(["train", "val"] if is_validated else ["train"])
            step.finish_output("train", features.parent, images_of(used), [*hits, *files])
            self._record(teachers, workers)
        self.hits = list(hits.values())
        for store, counts in hits.items():
            log.info("Wrote %s, with %s", store, counts)

    def plan(self, planner: Planner) -> Iterator[Estimate]:
        step = self.step.foreseen
        if self.project.transfer_sources and (frames := step.unlabelled()):
            encoders = self.project.encoders()
            for n, wanted in enumerate(encoders.passes(frames)[:1] + encoders.view_passes(frames)):
                yield planner.teacher_pass(
                    f"{self.name}: {f'view {n}' if n else 'features'}", wanted
                )
        yield from super().plan(planner)

    def keep(self, usage: Usage) -> None:
        super().keep(usage)
        if not self.frozen:
            with suppress(LogitbankError):
                usage.add_rows(self.step.foreseen.transfer_rows)
        for teacher in transfer_teachers_of(self.step):
            with suppress(LogitbankError):
                usage.rows.update(Store(teacher.paths.transfer).keys)

    def was_never_used(self, teacher: ListedTeacher) -> bool:
        """True of a default teacher that no method needs and that was never downloaded."""
        methods = [METHODS.get(name) for name in self.project.params.methods]
        is_used = any(method and method.transfer_source == "teachers" for method in methods)
        is_default = teacher.choice in TransferSettings().teachers
        if is_used or not is_default or teacher.paths.train.exists():
            return False
        return not hub.snapshots(teacher.model.partition("@")[0])

    def adopt(self) -> None:
        super().adopt()
        features = self.step.transfer_features
        if self.project.params.features.encoder != IMPORTED:
            origin = self.step.origin_of_output(features.parent, "train")
            for file in features.parent.glob("*.h5"):
                Features.adopt(file, self.project.bank, origin)

    @property
    def _stamp(self) -> Path:
        return INPUTS / f"transfer-{self.number}.json"

    def _announce(self, rows: int) -> None:
        name, frames = self.step.task.name, len(images_of(self.step.unlabelled()))
        counts = counted(rows, "transfer row"), counted(frames, "unlabelled frame")
        log.info("%s has %s, and %s", name, *counts)
        if not frames:
            log.warning(
                "Warning: a teacher helps most on unlabelled frames. "
                "`logitbank add-unlabelled` adds some."
            )

    def _record(self, teachers: Sequence[ListedTeacher], workers: Workers) -> None:
        """Write transfer.json. Several teachers are also tested as the mixture that teaches."""
        tested = [self.on_test_rows(teacher, workers) for teacher in teachers]
        more: dict[str, Any] = {}
        if teachers:
            more["unlabelled"] = len(images_of(self.step.unlabelled()))
        if len(teachers) > 1 and all(tested):
            shares = shares_by_accuracy([teacher.for_report().accuracy for teacher in teachers])
            more["together"] = self.test_scores(mixture(list(filter(None, tested)), shares))
        self.record(teachers, tested, self.step.transfer_file, **more)
