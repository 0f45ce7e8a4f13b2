"""A step's cached teachers, their weights, and the training runs that they make up."""

from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.files import write_versioned
from logitbank.cache.keys import digest
from logitbank.cache.shard import Values
from logitbank.cache.store import Store
from logitbank.pipeline.data.rows import Row, answer_name, in_fixed_order
from logitbank.pipeline.methods import Method
from logitbank.pipeline.methods.uniform_llm import UniformLlm
from logitbank.pipeline.runtime.model_files import short_name
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.teachers.past_student import StudentSpec
from logitbank.pipeline.teachers.vlm import prompt_for
from logitbank.pipeline.training.run import Run
from logitbank.pipeline.training.targets import Targets, student_targets, teacher_fault, vlm_targets
from logitbank.pipeline.weights import Evidence, Weights, imbalance_ratio
from logitbank.stages.continual.step import FORMAT_VERSION, Step


class StepRuns:
    """Reads stores, and never a teacher."""

    def __init__(self, step: Step) -> None:
        self.step, self.params = step, step.project.params
        self.rows = in_fixed_order(step.rows("train"))

    def write_weights(self) -> None:
        record: dict[str, Any] = {}
        for method, seed in self.step.project.runs:
            found = self._weights(method, self._past(method, seed))
            record.setdefault(method.name, {})[f"seed-{seed}"] = found
        record = {"synthetic": record} if self.params.demo else record
        write_versioned(self.step.weights_file, record, FORMAT_VERSION)

    def run(self, method: type[Method], seed: int) -> Run:
        step, past = self.step, self._past(method, seed)
        weights = step.weights(method.name, seed)
        if weights != self._weights(method, past):
            raise LogitbankError(
                f"{step.weights_file} is out of date. Run `logitbank weights --step {step.number}`."
            )
        teachers = [(self._by_row(weights, "beta_i"), targets) for targets in past]
        if vlm := self._vlm_of(method):
            vlm = replace(vlm, logits=method.vlm_logits(vlm.logits))
            teachers.append((self._by_row(weights, "chi"), vlm))
        earlier = step.so_far[:-1] if method.reads_old_rows else []
        options, train = step.project.options[method.name], step.train_settings
        factor = options.rate_factor if step.number > 1 and not step.task.rate else 1
        return Run(
            method=method,
            options=options,
            seed=seed,
            step=step.number,
            rows=[*self.rows, *in_fixed_order(row for old in earlier for row in old.rows("train"))],
            features=[source.features("train").resolve() for source in (step, *earlier)],
            encoder=self._features.description,
            own_features=[
                self._features.own_values,
                *(Features(old.features("train")).own_values for old in earlier),
            ],
            student=self.params.student,
            train=train.model_copy(update={"rate": train.rate * factor}),
            distill=method.distillation(self.params.distill),
            parent=self._parent(method, seed),
            alpha=weights["alpha"],
            teachers=teachers,
            rehearsal=self._rehearsal(method, seed),
        )

    def _weights(self, method: type[Method], past: list[Targets]) -> dict[str, Any]:
        settings, vlm = method.distillation(self.params.distill), self._vlm_of(method)
        imbalance = imbalance_ratio(self.step.answer_counts())
        past_right = np.array([targets.is_right(self.rows) for targets in past])
        answers = np.array([row.answer for row in self.rows])

        def over(answer: str | None) -> dict[str, Any]:
            rows = answers == answer if answer else slice(None)
            evidence = Evidence(
                acc_past=float(past_right[:, rows].mean()) if past else None,
                acc_llm=self._vlm_accuracy.get(answer, self._vlm_accuracy[None]) if vlm else None,
                imbalance=imbalance,
            )
            weights = Weights()
            if self.step.number > 1:
                weights = method.weights(evidence, settings, self.step.project.options[method.name])
            found = (
                asdict(weights) | {"beta_i": weights.beta / max(1, len(past))} | asdict(evidence)
            )
            # Rounded, so that the last bit of a logarithm does not differ between machines.
            return {name: round(value, 12) for name, value in found.items() if value is not None}

        record = over(None)
        if settings.per_class and (past or vlm):
            record["by_answer"] = {name: over(name) for name in np.unique(answers).tolist()}
        return record

    def _by_row(self, weights: dict[str, Any], name: str) -> Values:
        own = weights.get("by_answer", {})
        return np.array([own.get(row.answer, weights)[name] for row in self.rows], np.float32)

    @cached_property
    def _features(self) -> Features:
        features = Features(self.step.features("train"))
        features.positions([row.image_key for row in self.rows])
        return features

    def _vlm_of(self, method: type[Method]) -> Targets | None:
        if not method.uses_vlm or self.step.number == 1:
            return None
        # The control learns nothing from the scores.
        if not issubclass(method, UniformLlm) and self._vlm_fault:
            remedy = "Set `teacher.model`, or the task's own `teacher`, to a model that works"
            if self.step.has_imported_teacher:
                remedy = "Import the task again with each row's own scores"
            raise LogitbankError(
                f"The teacher of {self.step.task.name} {self._vlm_fault}, so it has nothing to "
                f"teach. {remedy}, or list only methods that need no VLM, such as `no-llm`."
            )
        return self._vlm

    @cached_property
    def _vlm_fault(self) -> str | None:
        """None where all rows have one answer, as a sound teacher may score those alike."""
        if len({row.answer for row in self.rows}) == 1:
            return None
        store, spelled = self._vlm_store(self.step.vlm_store)
        keys = list(dict.fromkeys(row.key for row in self.rows))
        return teacher_fault(store.read(keys, list(dict.fromkeys(spelled.values())), "loss"))

    @cached_property
    def _vlm(self) -> Targets:
        return self._vlm_targets(self.step.vlm_store, self.rows)

    @cached_property
    def _vlm_accuracy(self) -> dict[str | None, float]:
        """Overall, and by true answer. On validation rows, if it was tuned on the others."""
        rows, targets = self.rows, self._vlm
        if self.step.validation_store.exists():
            rows = self.step.rows("val")
            targets = self._vlm_targets(self.step.validation_store, rows)
        right, answers = targets.is_right(rows), np.array([row.answer for row in rows])
        shares: dict[str | None, float] = {None: float(right.mean())}
        shares.update({name: float(right[answers == name].mean()) for name in {*answers.tolist()}})
        return shares

    def _vlm_targets(self, path: Path, rows: list[Row]) -> Targets:
        store, spelled = self._vlm_store(path)
        return vlm_targets(store, rows, spelled, self.params.distill.transform)

    def _vlm_store(self, path: Path) -> tuple[Store, dict[str, str]]:
        """A whole store of this step's teacher, and each answer's label in it."""
        store, teacher, model = Store(path), self.params.teacher, self.step.teacher_name
        store.verify()
        spelled = self.step.spelled_answers()
        if self.step.has_imported_teacher:
            # Published scores cover the authors' answers, which may be only some of ours.
            spelled = {answer_name(t): t for t in store.labels if answer_name(t) in spelled}
        elif [store.teacher.get(key) for key in ("name", "prompt", "precision")] != [
            short_name(model),
            prompt_for(model, teacher.prompt),
            teacher.precision,
        ]:
            raise self._outdated(store, "with another prompt, model or precision", "cache-llm")
        return store, spelled

    def _past(self, method: type[Method], seed: int) -> list[Targets]:
        return [
            student_targets(
                self._store(self.step.past_store(method.name, seed, n), method, seed, n), self.rows
            )
            for n in method.past_steps(self.step.number)
        ]

    def _rehearsal(self, method: type[Method], seed: int) -> tuple[list[Row], Targets] | None:
        if not (pairs := self.step.rehearsal(method, seed)):
            return None
        path = self.step.rehearsal_store(method.name, seed)
        return pairs, student_targets(self._store(path, method, seed, self.step.number - 1), pairs)

    def _store(self, path: Path, method: type[Method], seed: int, past_step: int) -> Store:
        """A whole store, made by the student that this run had at an earlier step."""
        store = Store(path)
        store.verify()
        student = Checkpoint(self.step.so_far[past_step - 1].model(method.name, seed))
        if store.fingerprint != digest(StudentSpec.on(student, self._features).recipe):
            raise self._outdated(store, "by another student", "cache-teacher")
        return store

    def _parent(self, method: type[Method], seed: int) -> Checkpoint | None:
        if self.step.number == 1:
            return None
        parent = Checkpoint(self.step.so_far[-2].model(method.name, seed).resolve())
        parent.require_encoder(self._features)
        if parent.settings != self.params.student:
            raise LogitbankError(f"{parent.folder} has other student settings. Run `dvc repro`.")
        return parent

    def _outdated(self, store: Store, how: str, command: str) -> LogitbankError:
        remedy = f"Run `logitbank {command} --step {self.step.number}`."
        return LogitbankError(f"{store.path} was made {how}. {remedy}")
