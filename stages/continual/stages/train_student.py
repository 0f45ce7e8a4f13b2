"""The stage `train-student`: every method and seed, from cached features and logits."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from logitbank.cache.artifact import TEXT_ENCODER_FOLDER
from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import digest
from logitbank.cache.store import Store
from logitbank.pipeline.data.text import counted
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.methods import Method
from logitbank.pipeline.runtime.own_code import blaming
from logitbank.pipeline.scoring.estimate import Estimate, Planner
from logitbank.pipeline.step.builder import NO_VALIDATION, goes_by_frame
from logitbank.pipeline.step.scope import ScopeFitter
from logitbank.pipeline.students.checkpoint import Checkpoint, include_scope
from logitbank.pipeline.students.own import OwnStudent
from logitbank.pipeline.teachers.encoders import EncoderSpec, include_encoder
from logitbank.pipeline.teachers.past_student import StudentSpec
from logitbank.pipeline.training.inputs import is_small
from logitbank.pipeline.training.run import train_all
from logitbank.stages.continual.runs import (
    builder_of,
    teachers_outputs,
    validation_of,
    weighted_run,
)
from logitbank.stages.continual.step import Step, StepStage
from logitbank.stages.continual.teachers import teachers_of, transfer_teachers_of
from logitbank.stages.project.stage import BankingStage, Usage, models_in

log = logging.getLogger(__name__)


class TrainStudent(StepStage, BankingStage):
    command = "train-student"
    computes = "training", "inference", "pooling", "by-frame", "boxes", "row-gradients", "scope"
    runs_methods = True

    def __init__(self, step: Step, previous: "TrainStudent | None") -> None:
        super().__init__(step)
        self._previous = previous
        task = f"tasks.{step.number - 1}"
        self.params = ("methods", "seeds", "options", "student", "train", "distill", task)

    def deps(self) -> list[Path]:
        step, parents = self.step, [earlier.models for earlier in self.step.earlier[-1:]]
        train = step.rows_folder("train"), step.features("train").parent
        transfer = [step.transfer_features.parent] if step.has_transfer else []
        val = [f for s in step.validated for f in (s.rows_folder("val"), s.features("val").parent)]
        return [*train, *val, *transfer, *teachers_outputs(step), step.weights_file, *parents]

    def writes(self) -> list[Path]:
        return [self.step.models]

    def stamped(self) -> object:
        student, methods = self.project.student, super().stamped()
        if isinstance(student, OwnStudent):
            return [methods, student.source]
        return methods

    def stamps(self) -> dict[Path, object]:
        validated = self.step.foreseen.validated
        if self.project.params.train.keep == "best" and not any(s.rows("val") for s in validated):
            raise LogitbankError(NO_VALIDATION)
        return super().stamps()

    def run(self) -> None:
        step, project = self.step, self.project
        bank, builder = project.bank, builder_of(step)
        runs = {
            step.model(method.name, seed): weighted_run(step, builder, method, seed)
            for method, seed in project.runs
        }
        for folder in step.models.glob("*/seed-*"):
            Checkpoint.adopt(folder, bank)
        if new := [run for run in runs.values() if not run.kept(bank.run(run.key))]:
            with project.workers() as workers:
                train_all(new, bank, workers)
        trained_images, encoder = [], project.locate(project.params.features.encoder)
        scopes = ScopeFitter(builder.rows, builder.features, validation_of(step))
        for folder, run in runs.items():
            checkpoint = run.finished(bank)
            checkpoint.copy_to(folder)
            include_scope(folder, scopes.fit(checkpoint, run.parent))
            # The last student is the one that people take away. If every one held its experts,
            # work/ would grow with the square of the number of tasks.
            if step.number == len(project.params.tasks):
                checkpoint.include_experts(folder)
            else:
                earlier = [old.model(run.method.name, run.seed) for old in step.earlier]
                checkpoint.refer_to_experts(folder, earlier)
            include_encoder(folder, run.encoder["encoder"], encoder)
            if text := project.text_encoder():
                include_encoder(folder, text.description, text.files.name, TEXT_ENCODER_FOLDER)
            trained_images += checkpoint.trained_images
        step.finish_output("buffers", step.models, trained_images, runs)
        reused = len(runs) - len(new)
        log.info(
            "Step %d: %s trained, %d reused", step.number, counted(len(new), "student"), reused
        )

    def plan(self, planner: Planner) -> Iterator[Estimate]:
        params, total, done = self.project.params, len(self.project.runs), self.published
        training, to_train = params.training_of(self.step.task), total - len(done)

        def cost() -> tuple[float, int]:
            from logitbank.pipeline.training.timing_probe import training_cost

            methods = [method for method, seed in self.project.runs if (method, seed) not in done]
            passes = sum(m.passes(training, self.project.options[m.name]) for m in methods)
            rows, given = self.step.read_task().split("train"), params.features
            student, workers = self.project.student, self.project.workers()
            encoder = self.project.encoder() if given.tuned_blocks else None
            top = encoder.top if isinstance(encoder, EncoderSpec) else None
            inputs = given.grid**2, top, goes_by_frame(student, bool(top)), bool(given.text_encoder)
            with blaming(f"The student {student.kind}"):
                one = training_cost(student, rows, training, *inputs)
            cores = workers.cores_for(to_train, is_small(student, bool(top)))
            at_once = min(to_train, max(workers.count, cores))
            return passes * len(rows) * one.seconds_a_row / at_once, to_train * one.bytes

        yield planner.training(self.name, "students", total, to_train, cost)

    def keep(self, usage: Usage) -> None:
        """Keep the students in work/. For one that is absent, keep each that could be it."""
        step, params = self.step, self.project.params
        students = list(models_in(Checkpoint, step.models.glob("*/seed-*")))
        lacking = {(method, seed) for method in params.methods for seed in params.seeds}
        lacking -= {_run_of(student) for student in students if self._may_be_ours(student)}
        if lacking:
            banked = (s for s in usage.banked(Checkpoint) if s.about["step"] == step.number)
            students += [s for s in banked if self._may_be_ours(s) and _run_of(s) in lacking]
        for student in students:
            usage.whole.update(filter(None, [student.run, student.about["start"]]))
            usage.whole.add(digest(StudentSpec(student, Path(), None).recipe))

    @cached_property
    def published(self) -> list[tuple[type[Method], int]]:
        """The runs that work/ shows to be done. Any other may still turn out to be in the bank."""
        step, previous, done = self.step.foreseen, self._previous, []
        # A run whose parent is to be trained again is not done either.
        candidates = previous.published if previous and not previous.frozen else self.project.runs
        builder = builder_of(step)
        for method, seed in candidates:
            with suppress(LogitbankError):
                run = weighted_run(step, builder, method, seed)
                is_published = run.key == Checkpoint(step.model(method.name, seed)).run
                if is_published and self._has_current_teachers(method, run.encoder):
                    done.append((method, seed))
        return done

    def _may_be_ours(self, student: Checkpoint) -> bool:
        """Whether it has our settings. The user's code is not run, so theirs goes by its kind."""
        ours, its = self.project.params.student, student.settings
        return its.kind == ours.kind if isinstance(its, OwnStudent) else its == ours

    def _has_current_teachers(self, method: type[Method], features: dict[str, Any]) -> bool:
        step, project = self.step, self.project
        is_encoded = project.params.features.encoder != IMPORTED
        if is_encoded and features["fingerprint"] != digest(project.encoder().recipe):
            return False
        text = project.text_encoder()
        if features.get("text", {}).get("fingerprint") != (text and digest(text.recipe)):
            return False
        teachers = teachers_of(step) if method.uses_vlm else []
        if method.transfer_source == "teachers":
            teachers += transfer_teachers_of(step.foreseen)
        return all(
            Store(teacher.paths.train).fingerprint == digest(teacher.ready.spec.recipe)
            for teacher in teachers
            if not teacher.is_imported
        )


def _run_of(student: Checkpoint) -> tuple[str, int]:
    return student.about["method"], student.about["seed"]
