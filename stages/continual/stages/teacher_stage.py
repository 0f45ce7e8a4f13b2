"""What the stages that cache frozen teachers have in common."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from logitbank.cache.errors import DamageError, LogitbankError
from logitbank.cache.files import read_json, scratch_in, write_versioned
from logitbank.cache.matrix import whole
from logitbank.cache.store import Store
from logitbank.pipeline.data.scores import scores_on
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.estimate import Estimate, Planner
from logitbank.pipeline.scoring.features import copy_scores, imported_scores
from logitbank.pipeline.scoring.passes import HitCounts, TeacherPass
from logitbank.pipeline.scoring.teacher_choice import is_own_file
from logitbank.pipeline.settings import DistillSettings
from logitbank.pipeline.teachers.fitted import FITTED, FittedSpec
from logitbank.pipeline.training.fitted_heads import head_runs, state_passes
from logitbank.pipeline.training.frozen_teachers import cache_pass, estimates, seconds_spent
from logitbank.pipeline.training.targets import Targets
from logitbank.stages.continual.step import FORMAT_VERSION, Step, StepStage, steps_of
from logitbank.stages.continual.teachers import StepTeacher
from logitbank.stages.project.pins import as_last_used
from logitbank.stages.project.stage import BankingStage, Usage

TEACHING = (
    "scoring",
    "contrastive",
    "own-teacher",
    "vlm-states",
    "fitted-head",
    "pooling",
    "weights",
)
# The report has each teacher's own best answer, so that `distill` reruns none of these stages.
PLAIN = DistillSettings()


class TeacherStage(StepStage, BankingStage):
    @abstractmethod
    def named(self, step: Step) -> Sequence[StepTeacher]:
        """The teachers that params.yaml gives this stage."""

    @property
    @abstractmethod
    def is_needed(self) -> bool:
        """Whether any method learns from them."""

    def teachers(self, step: Step) -> Sequence[StepTeacher]:
        return self.named(step) if self.is_needed else []

    def stamp_of(self, teacher: StepTeacher) -> object:
        """It also refuses a teacher that could not score what the bank lacks."""
        step = teacher.step
        if teacher.is_imported:
            store = imported_scores(step.task_folder)
            store.read([row.key for row in step.rows("train")], store.labels[:1])
            return store.fingerprint
        spec, passes = teacher.spec(), self._all_passes(teacher)
        for wanted in passes:
            if wanted.banked(self.project.bank).misses():
                spec.check(wanted.rows, wanted.labels)
        rows = [row for wanted in passes for row in wanted.rows if row.split in step.held_out]
        said = [[row.key, row.answer, *row.also_accepted] for row in rows]
        return [spec.name, spec.recipe, said, teacher.choice.shortlist]

    def publish(self, teacher: StepTeacher, workers: Workers) -> dict[Path, HitCounts]:
        """Write its stores."""
        if teacher.is_imported:
            rows = self.step.rows("train")
            copy_scores(self.step.task_folder, rows, teacher.store)
            labels = len(Store(teacher.store).labels)
            return {teacher.store: HitCounts(len(rows), labels, 0, len(rows) * labels)}
        return {
            out: cache_pass(wanted, out, self.project.bank, workers, teacher.spellings())
            for out, wanted in teacher.passes().items()
        }

    def on_test_rows(self, teacher: StepTeacher, workers: Workers) -> Targets | None:
        """They stay in the bank, as only their scores are published."""
        bank = self.project.bank
        if not (wanted := teacher.test_pass()):
            return None
        with scratch_in(teacher.folder.parent, "test") as scratch:
            cache_pass(wanted, scratch / "test.zarr", bank, workers, teacher.spellings())
            bank.memo(scratch / "test.zarr").unlink(missing_ok=True)
            found = teacher.cached(PLAIN).targets_for(Store(scratch / "test.zarr"), wanted.rows)
            return Targets(found.answers, whole(found.logits))

    def record(
        self,
        teachers: Sequence[StepTeacher],
        tested: Sequence[Targets | None],
        file: Path,
        **more: object,
    ) -> None:
        """Write what the report says of the teachers, which outlives their stores."""
        records = [self._about(*pair, file) for pair in zip(teachers, tested, strict=True)]
        first, *others = records or [{}]
        write_versioned(file, first | ({"others": others} if others else {}) | more, FORMAT_VERSION)

    def _about(self, teacher: StepTeacher, tested: Targets | None, file: Path) -> dict[str, Any]:
        bank, store = self.project.bank, Store(teacher.store)
        stores = [Store(path) for path in teacher.taught_stores if path.exists()]
        cells = sum(own.cell_count() for own in stores)
        about: dict[str, Any] = {"fingerprint": store.fingerprint, "cells": cells}
        passes = [] if teacher.is_imported else list(teacher.passes().values())
        seconds = seconds_spent(passes, bank)
        before = read_json(file) if file.exists() else {}
        for earlier in (before, *before.get("others", ())):
            # The store came from another machine, together with the time that it took there.
            if seconds is None and about.items() <= earlier.items():
                seconds = earlier["seconds"]
        split = "out of fold" if store.teacher["kind"] == FITTED else "train"
        about |= {
            "name": store.teacher["name"],
            "accuracy": teacher.cached(PLAIN).accuracy,
            "split": "val" if teacher.validation_store.exists() else split,
            "seconds": seconds or None,
        }
        if tested and (wanted := teacher.test_pass()):
            spent = seconds_spent([wanted], bank)
            cost = {"seconds_a_row": spent / len(wanted.rows) if spent else None}
            about["test"] = self.test_scores(tested) | cost
        return about

    def test_scores(self, tested: Targets) -> dict[str, Any]:
        return dict(scores_on(self.step.rows("test"), tested.best()))

    def plan(self, planner: Planner) -> Iterator[Estimate]:
        self.adopt()
        for teacher in self.teachers(self.step.foreseen):
            if not teacher.is_imported:
                first, *others = self._all_passes(teacher)
                rows = [row for wanted in (first, *others) for row in wanted.rows]
                name = self.name if teacher.number == 1 else f"{self.name}: {first.spec.name}"
                yield from estimates(planner, name, first.on(rows))

    def keep(self, usage: Usage) -> None:
        """Also while no method uses the scores, as they are the costliest thing in the bank."""
        teachers = self.named(self.step)
        for path in teachers[0].folder.glob("*.zarr") if teachers else ():
            with suppress(DamageError):
                usage.teachers.add(Store(path).fingerprint)
        for teacher in () if self.frozen else teachers:
            if teacher.is_imported or self.is_unmet(teacher):
                continue
            if not is_own_file(teacher.model):
                self._keep_model(teacher, usage)
            elif not teacher.is_published:
                # Only its code could tell its fingerprint, so it may be any that was ever used.
                usage.teachers |= usage.bank.register.used(self.project.root) or set()

    def is_unmet(self, teacher: StepTeacher) -> bool:
        """Whether it surely has no cells, so that `gc` need not ask the hub about it."""
        return False

    def adopt(self) -> None:
        """Every step's stores, as the tasks may have been reordered since they were pulled."""
        for step in steps_of(self.project):
            for teacher in self.named(step):
                origin = step.origin_of_output(teacher.folder, "train")
                for path in () if teacher.is_imported else teacher.taught_stores:
                    Store.adopt(path, self.project.bank, origin)

    def _keep_model(self, teacher: StepTeacher, usage: Usage) -> None:
        spec = teacher.found(as_last_used(teacher.model, usage.bank))
        if not isinstance(spec, FittedSpec):
            usage.add_teacher(spec)
            return
        for states in state_passes(spec, []):
            usage.add_teacher(states.spec)
        # As it was last fitted, and as it would be now.
        for step in (self.step, self.step.foreseen):
            with suppress(LogitbankError):
                fitted = spec.on(step.rows("train"))
                usage.add_teacher(fitted)
                usage.whole.update(run.key for run in head_runs(fitted))

    def _all_passes(self, teacher: StepTeacher) -> list[TeacherPass]:
        return [*teacher.passes().values(), *filter(None, [teacher.test_pass()])]
