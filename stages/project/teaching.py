"""A step's cached teachers, their weights, and the training runs that they make up."""

from dataclasses import asdict
from functools import cached_property
from statistics import fmean
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.files import write_json
from logitbank.cache.keys import digest
from logitbank.cache.store import Store
from logitbank.pipeline.checkpoint import Checkpoint
from logitbank.pipeline.methods import Method
from logitbank.pipeline.past_student import StudentSpec
from logitbank.pipeline.runs import Run
from logitbank.pipeline.targets import Targets, student_targets, vlm_targets
from logitbank.pipeline.weights import Evidence, Weights, imbalance_ratio
from logitbank.stages.project.layout import Step


class Teaching:
    """Reads stores, and never a teacher."""

    def __init__(self, step: Step) -> None:
        self.step, self.params = step, step.project.params
        self.rows = step.training_rows()

    def write_weights(self) -> None:
        record: dict[str, Any] = {}
        for method, seed in self.step.project.runs:
            record.setdefault(method.name, {})[f"seed-{seed}"] = self._weights(method, seed)
        write_json(self.step.weights_file, {"synthetic": record} if self.params.demo else record)

    def run(self, method: type[Method], seed: int) -> Run:
        step, weights = self.step, self.step.weights(method.name, seed)
        if weights != self._weights(method, seed):
            raise LogitbankError(
                f"{step.weights_file} is out of date. Run `logitbank weights --step {step.number}`."
            )
        teachers = [(weights["beta_i"], targets) for targets in self._past(method, seed)]
        if method.uses_vlm and step.number > 1:
            teachers.append((weights["chi"], self._vlm))
        return Run(
            method=method,
            seed=seed,
            step=step.number,
            rows=self.rows,
            features=self._features.path.resolve(),
            encoder_fingerprint=self._features.fingerprint,
            feature_shape=(self._features.patches, self._features.width),
            student=self.params.student,
            train=step.train_settings,
            distill=self.params.distill,
            parent=self._parent(method, seed),
            alpha=weights["alpha"],
            teachers=teachers,
        )

    def _weights(self, method: type[Method], seed: int) -> dict[str, float]:
        past, first = self._past(method, seed), self.step.number == 1
        evidence = Evidence(
            acc_past=fmean(targets.accuracy(self.rows) for targets in past) if past else None,
            acc_llm=self._vlm.accuracy(self.rows) if method.uses_vlm and not first else None,
            imbalance=imbalance_ratio(self.step.answer_counts()),
        )
        weights = Weights() if first else method.weights(evidence, self.params.distill)
        found = asdict(weights) | {"beta_i": weights.beta / max(1, len(past))} | asdict(evidence)
        # Rounded, so that the last bit of a logarithm does not differ between machines.
        return {name: round(value, 12) for name, value in found.items() if value is not None}

    @cached_property
    def _features(self) -> Features:
        features = Features(self.step.features("train"))
        features.positions([row.image_key for row in self.rows])
        return features

    @cached_property
    def _vlm(self) -> Targets:
        store, teacher = Store(self.step.vlm_store), self.params.teacher
        store.verify()
        made_with = store.teacher.get("prompt"), store.teacher.get("precision")
        if made_with != (teacher.prompt, teacher.precision):
            raise self._outdated(store, "with another prompt or precision", "cache-llm")
        spelled = self.step.spelled_answers()
        return vlm_targets(store, self.rows, spelled, self.params.distill.transform)

    def _past(self, method: type[Method], seed: int) -> list[Targets]:
        targets = []
        for number in method.past_steps(self.step.number):
            store = Store(self.step.past_store(method.name, seed, number))
            store.verify()
            student = Checkpoint(self.step.so_far[number - 1].model(method.name, seed))
            if store.fingerprint != digest(
                StudentSpec(student, self.step.features("train")).recipe
            ):
                raise self._outdated(store, "by another student", "cache-teacher")
            targets.append(student_targets(store, self.rows))
        return targets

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
