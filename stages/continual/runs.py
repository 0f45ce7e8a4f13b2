"""Handing a step's files and settings to the run builder."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.methods import Method
from logitbank.pipeline.step.builder import Learner, RunBuilder
from logitbank.pipeline.training.inputs import Validation
from logitbank.pipeline.training.run import Run
from logitbank.pipeline.training.targets import CachedTeacher
from logitbank.pipeline.training.transfer import CachedTransfer
from logitbank.stages.continual.step import Step
from logitbank.stages.continual.teachers import teachers_of, transfer_teachers_of


class StepRuns:
    def __init__(self, step: Step) -> None:
        self.step, params = step, step.project.params
        self.builder = RunBuilder(
            rows=step.rows("train"),
            features_file=step.features("train"),
            answer_counts=step.answer_counts(),
            student=step.project.student,
            training=params.training_of(step.task),
            distill=params.distill,
            has_own_rate=bool(step.task.rate),
            views=params.features.views,
            validation=[
                Validation(rows, own.features("val").resolve())
                for own in step.validated
                if params.train.validates and (rows := own.rows("val"))
            ],
        )

    def learner(self, method: type[Method], seed: int) -> Learner:
        step = self.step
        return Learner(
            method,
            step.project.options[method.name],
            seed,
            students=[earlier.model(method.name, seed) for earlier in step.earlier],
            stores=step.past_stores / method.name / f"seed-{seed}",
        )

    def weights(self, method: type[Method], seed: int) -> dict[str, Any]:
        return self.builder.weights(self.learner(method, seed), self._frozen_of(method))

    def run(self, method: type[Method], seed: int) -> Run:
        step = self.step
        if step.weights(method.name, seed) != self.weights(method, seed):
            raise LogitbankError(
                f"{step.weights_file} is out of date. Run `logitbank weights --step {step.number}`."
            )
        old = step.earlier if method.reads_old_rows else []
        old_tasks = [(earlier.rows("train"), earlier.features("train")) for earlier in old]
        learner, transfer = self.learner(method, seed), self._transfer_of(method)
        return self.builder.run(learner, self._frozen_of(method), old_tasks, transfer)

    def _transfer_of(self, method: type[Method]) -> CachedTransfer | None:
        if not method.transfer_source:
            return None
        return self._taught_transfer if method.transfer_source == "teachers" else self._transfer

    @cached_property
    def _transfer(self) -> CachedTransfer:
        rows, features = self.step.transfer_rows, self.step.transfer_features
        if rows and not features.exists():
            raise LogitbankError(
                f"{features} is missing. Run `logitbank cache-transfer --step {self.step.number}`."
            )
        return CachedTransfer(rows, features)

    @cached_property
    def _taught_transfer(self) -> CachedTransfer:
        teachers = transfer_teachers_of(self.step) if self._transfer.rows else []
        cached = [(own.cached(), own.opened(own.transfer_store)) for own in teachers]
        return replace(self._transfer, teachers=cached)

    def _frozen_of(self, method: type[Method]) -> list[CachedTeacher]:
        return self._frozen if method.uses_vlm else []

    @cached_property
    def _frozen(self) -> list[CachedTeacher]:
        return [teacher.cached() for teacher in teachers_of(self.step)]


def teachers_outputs(step: Step) -> list[Path]:
    return [step.vlm_store.parent, step.past_stores] if step.number > 1 else []
