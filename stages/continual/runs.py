"""Handing a step's files and settings to the run builder."""

from functools import cached_property
from pathlib import Path
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.cache.store import Store
from logitbank.pipeline.data.rows import answer_name
from logitbank.pipeline.methods import Method
from logitbank.pipeline.runtime.model_files import short_name
from logitbank.pipeline.teachers.vlm import prompt_for
from logitbank.pipeline.training.builder import Learner, RunBuilder
from logitbank.pipeline.training.run import Run
from logitbank.pipeline.training.targets import CachedVlm
from logitbank.stages.continual.step import Step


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
        return self.builder.weights(self.learner(method, seed), self._vlm_of(method))

    def run(self, method: type[Method], seed: int) -> Run:
        step = self.step
        if step.weights(method.name, seed) != self.weights(method, seed):
            raise LogitbankError(
                f"{step.weights_file} is out of date. Run `logitbank weights --step {step.number}`."
            )
        old = step.earlier if method.reads_old_rows else []
        old_tasks = [(earlier.rows("train"), earlier.features("train")) for earlier in old]
        return self.builder.run(self.learner(method, seed), self._vlm_of(method), old_tasks)

    def _vlm_of(self, method: type[Method]) -> CachedVlm | None:
        return self._vlm if method.uses_vlm and self.step.number > 1 else None

    @cached_property
    def _vlm(self) -> CachedVlm:
        step, validation = self.step, None
        store, spelled = self._store(step.vlm_store), step.spelled_answers()
        if step.has_imported_teacher:
            # Published scores cover the authors' answers, which may be only some of ours.
            spelled = {answer_name(t): t for t in store.labels if answer_name(t) in spelled}
        if step.validation_store.exists():
            validation = self._store(step.validation_store), step.rows("val")
        transform = step.project.params.distill.transform
        return CachedVlm(store, self.builder.rows, spelled, transform, validation)

    def _store(self, path: Path) -> Store:
        """A whole store of this step's teacher."""
        step, store, settings = self.step, Store(path), self.step.project.params.teacher
        store.verify()
        if not step.has_imported_teacher:
            model = step.teacher_name
            wanted = [short_name(model), prompt_for(model, settings.prompt), settings.precision]
            if [store.teacher.get(key) for key in ("name", "prompt", "precision")] != wanted:
                raise LogitbankError(
                    f"{path} was made with another prompt, model or precision. "
                    f"Run `logitbank cache-llm --step {step.number}`."
                )
        return store


def teachers_outputs(step: Step) -> list[Path]:
    return [step.vlm_store.parent, step.past_stores] if step.number > 1 else []
