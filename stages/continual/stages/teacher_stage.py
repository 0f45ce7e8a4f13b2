"""What the stages that cache frozen teachers have in common."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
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
from logitbank.pipeline.step.fitted_heads import head_runs, state_passes
from logitbank.pipeline.step.teachers import StepTeacher, estimates, seconds_spent
from logitbank.pipeline.teachers.own import is_own_file
from logitbank.pipeline.training.targets import Targets
from logitbank.stages.continual.step import FORMAT_VERSION, Step, StepStage, steps_of
from logitbank.stages.continual.teachers import ListedTeacher
from logitbank.stages.project.pins import as_last_used
from logitbank.stages.project.stage import BankingStage, Usage

# The computations in `VERSIONS` that caching a teacher may do.
TEACHING = (
    "scoring",
    "contrastive",
    "own-teacher",
    "vlm-states",
    "fitted-head",
    "pooling",
    "weights",
)


class TeacherStage(StepStage, BankingStage):
    @abstractmethod
    def named(self, step: Step) -> Sequence[ListedTeacher]:
        """The teachers that params.yaml gives this stage."""

    @property
    @abstractmethod
    def is_needed(self) -> bool:
        """Whether any method learns from them."""

    def teachers(self, step: Step) -> Sequence[ListedTeacher]:
        return self.named(step) if self.is_needed else []

    def stamp_of(self, teacher: ListedTeacher) -> object:
        """What decides its stores. A teacher that could not score them is refused."""
        step = teacher.step
        if teacher.is_imported:
            store = imported_scores(step.task_folder)
            store.read([row.key for row in step.rows("train")], store.labels[:1])
            return store.fingerprint
        spec, passes = teacher.ready.spec, self._all_passes(teacher)
        for wanted in passes:
            teacher.ready.require_able(wanted, self.project.bank)
        rows = [row for wanted in passes for row in wanted.rows if row.split in step.held_out]
        truth = [[row.key, row.answer, *row.also_accepted] for row in rows]
        return [spec.name, spec.recipe, truth, teacher.choice.shortlist]

    def publish(self, teacher: ListedTeacher, workers: Workers) -> dict[Path, HitCounts]:
        """Write the teacher's stores, and return what each scored and reused."""
        if teacher.is_imported:
            rows = self.step.rows("train")
            copy_scores(self.step.task_folder, rows, teacher.paths.train)
            labels = len(Store(teacher.paths.train).labels)
            return {teacher.paths.train: HitCounts(len(rows), labels, 0, len(rows) * labels)}
        return {
            out: self._ready(teacher).cache(wanted, out, self.project.bank, workers)
            for out, wanted in teacher.passes().items()
        }

    def on_test_rows(self, teacher: ListedTeacher, workers: Workers) -> Targets | None:
        """Its logits on the test rows, if it is tested. Their cells stay in the bank alone."""
        bank = self.project.bank
        if not (wanted := teacher.test_pass()):
            return None
        with scratch_in(teacher.folder.parent, "test") as scratch:
            teacher.ready.cache(wanted, scratch / "test.zarr", bank, workers)
            bank.memo(scratch / "test.zarr").unlink(missing_ok=True)
            found = teacher.for_report().targets_for(Store(scratch / "test.zarr"), wanted.rows)
            return Targets(found.answers, whole(found.logits))

    def record(
        self,
        teachers: Sequence[ListedTeacher],
        tested: Sequence[Targets | None],
        file: Path,
        **more: object,
    ) -> None:
        """Write what the report says of the teachers, which outlives their stores."""
        records = [self._about(*pair, file) for pair in zip(teachers, tested, strict=True)]
        first, *others = records or [{}]
        write_versioned(file, first | ({"others": others} if others else {}) | more, FORMAT_VERSION)

    def _about(self, teacher: ListedTeacher, tested: Targets | None, file: Path) -> dict[str, Any]:
        bank, store = self.project.bank, Store(teacher.paths.train)
        stores = [Store(path) for path in teacher.taught_stores if path.exists()]
        cells = sum(taught.cell_count() for taught in stores)
        about: dict[str, Any] = {"fingerprint": store.fingerprint, "cells": cells}
        passes = [] if teacher.is_imported else list(teacher.passes().values())
        seconds = seconds_spent(passes, bank)
        before = read_json(file) if file.exists() else {}
        for earlier in (before, *before.get("others", ())):
            # The store came from another machine, together with the time that it took there.
            if seconds is None and about.items() <= earlier.items():
                seconds = earlier["seconds"]
        read = teacher.for_report()
        split = "out of fold" if read.is_fitted else "train"
        about |= {
            "name": store.teacher["name"],
            "accuracy": read.accuracy,
            "split": "val" if teacher.paths.validation.exists() else split,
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
                yield from estimates(planner, name, self._ready(teacher).trial(first.on(rows)))

    def keep(self, usage: Usage) -> None:
        """Keep their scores even while no method uses them, as they cost the most to make."""
        teachers = self.named(self.step)
        for path in teachers[0].folder.glob("*.zarr") if teachers else ():
            with suppress(DamageError):
                usage.teachers.add(Store(path).fingerprint)
        for teacher in () if self.frozen else teachers:
            if teacher.is_imported or self.was_never_used(teacher):
                continue
            if not is_own_file(teacher.model):
                self._keep_model(teacher, usage)
            elif not teacher.is_published:
                # Only its code could tell its fingerprint, so it may be any that was ever used.
                usage.teachers |= usage.bank.register.used(self.project.root) or set()
            else:
                # The features under heads that are fitted on an encoder of the user's own.
                usage.teachers.update(Store(teacher.paths.train).teacher.get("states", ()))

    def was_never_used(self, teacher: ListedTeacher) -> bool:
        """Whether the teacher surely has no cells, so that `gc` need not ask the hub about it."""
        return False

    def adopt(self) -> None:
        """Bank every step's stores, as the tasks may have been reordered since a `dvc pull`."""
        for step in steps_of(self.project):
            for teacher in self.named(step):
                stores = () if teacher.is_imported else teacher.taught_stores
                for path in filter(Path.exists, stores):
                    origin = step.origin_of_output(teacher.folder, "train")
                    Store.adopt(path, self.project.bank, origin)

    def _keep_model(self, teacher: ListedTeacher, usage: Usage) -> None:
        spec = teacher.found(as_last_used(teacher.model, usage.bank))
        if not spec.fitting:
            usage.add_teacher(spec)
            return
        for states in state_passes(spec, []):
            usage.add_teacher(states.spec)
        # As it was last fitted, and as it would be now.
        for step in (self.step, self.step.foreseen):
            with suppress(LogitbankError):
                fitted = spec.fitted_on(step.rows("train"))
                usage.add_teacher(fitted)
                usage.whole.update(run.key for run in head_runs(fitted))

    def _ready(self, teacher: ListedTeacher) -> StepTeacher:
        """The teacher, with the readings that its trial is to have."""
        project, shared = self.project, self.project.params.distill
        taught = [project.options[method.name] for method in project.methods if method.uses_vlm]
        readings = [options.distill_over(shared) for options in taught]
        return replace(teacher.ready, readings=readings or teacher.ready.readings)

    def _all_passes(self, teacher: ListedTeacher) -> list[TeacherPass]:
        return [*teacher.passes().values(), *filter(None, [teacher.test_pass()])]
