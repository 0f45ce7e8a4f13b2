"""Putting equation 2 together: a step's cached teachers and their weights make up a run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features, view_files
from logitbank.cache.keys import digest
from logitbank.cache.matrix import matrix_of
from logitbank.cache.store import Store
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row, in_fixed_order
from logitbank.pipeline.scoring.passes import HitCounts, TeacherPass
from logitbank.pipeline.scoring.publish import cache_scores
from logitbank.pipeline.settings import (
    POOLING_KINDS,
    DistillSettings,
    StudentSettings,
    TrainSettings,
)
from logitbank.pipeline.step.teachers import TeacherStores
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.students.own import Architecture
from logitbank.pipeline.students.prototypes import Restyling
from logitbank.pipeline.teachers.encoders import EncoderSpec
from logitbank.pipeline.teachers.own_encoder import AnyEncoderSpec
from logitbank.pipeline.teachers.past_student import StudentSpec
from logitbank.pipeline.training.inputs import Rehearsal, Validation
from logitbank.pipeline.training.method import Method
from logitbank.pipeline.training.run import Run
from logitbank.pipeline.training.targets import CachedTeacher, Targets
from logitbank.pipeline.training.transfer import CachedTransfer, Transfer, best_read
from logitbank.pipeline.versions import VERSIONS
from logitbank.pipeline.weights import Evidence, Weights, imbalance_ratio, shares_by_accuracy

# Some rows, and the file that has their features.
EncodedRows = tuple[Sequence[Row], Path]
# α, β and χ with the evidence for them, by name, as weights.json has them for one run.
WeightsRecord = dict[str, Any]
NO_VALIDATION = (
    "`train.keep: best` needs validation rows. Mark some as `val`, or draw them with "
    "`logitbank split-task --validation 0.15`."
)


@dataclass(frozen=True)
class Learner:
    """One method and seed, with what it has from the steps before this one."""

    method: type[Method]
    options: Any
    seed: int
    students: Sequence[Path] = ()  # its checkpoint of each earlier step
    stores: Path = Path()  # the folder for those students' logits on this step's rows

    @property
    def step(self) -> int:
        return len(self.students) + 1


@dataclass(frozen=True)
class PastStore:
    """Where a past student's logits on these rows are stored."""

    path: Path
    student: Checkpoint
    rows: Sequence[Row]
    restyling: Restyling | None = None

    def spec_on(self, features: Features) -> StudentSpec:
        return replace(StudentSpec.on(self.student, features), restyling=self.restyling)


def read_teacher(
    stores: TeacherStores, train: Sequence[Row], reading: DistillSettings
) -> CachedTeacher:
    """A frozen teacher's logits and accuracy, from its stores."""
    return CachedTeacher(stores.train, train, stores.spelled, reading, stores.validation)


def read_transfer_teacher(stores: TeacherStores, train: Sequence[Row]) -> CachedTeacher:
    """The same for a transfer teacher, whose reading `distill` does not set."""
    return best_read(partial(read_teacher, stores, train))


def goes_by_frame(student: Architecture, has_top: bool) -> bool:
    """Whether a batch takes a frame's rows together, as most of this student's work is by frame."""
    return has_top or student.kind in POOLING_KINDS


@dataclass
class RunBuilder:
    """Makes the runs of one step, from what is cached for it."""

    rows: Sequence[Row]  # the task's training rows
    features_file: Path
    answer_counts: Mapping[str, int]  # over the training rows of this task and all before it
    student: Architecture = field(default_factory=StudentSettings)
    training: TrainSettings = field(default_factory=TrainSettings)
    distill: DistillSettings = field(default_factory=DistillSettings)  # under a method's own
    has_task_rate: bool = False  # a method's `rate_factor` leaves a task's rate alone
    views: int = 0  # of each image, which lie beside each features file
    validation: Sequence[Validation] = ()  # of each task so far that has such rows
    # Each of these is called only for a run that needs it.
    encoder: Callable[[], AnyEncoderSpec | None] = lambda: None  # of the images
    frozen_teachers: Callable[[], Sequence[TeacherStores]] = tuple
    old_tasks: Callable[[], Sequence[EncodedRows]] = tuple  # each earlier task's training rows
    unlabelled: Callable[[], EncodedRows] = lambda: ((), Path())
    transfer_rows: Callable[[], EncodedRows] | None = None
    transfer_teachers: Callable[[], Sequence[TeacherStores]] = tuple
    _read: dict[Path, Targets] = field(default_factory=dict, init=False)  # past students' stores
    _readings: dict[DistillSettings, list[CachedTeacher]] = field(default_factory=dict, init=False)

    def cache_past_students(self, learner: Learner, bank: Bank) -> dict[Path, HitCounts]:
        hits = {}
        for past in [*self._past(learner, self.rows), *self._rehearsed(learner).values()]:
            spec = past.spec_on(self.features)
            self._read.pop(past.path, None)
            hits[past.path] = cache_scores(
                TeacherPass(spec, past.rows, past.student.answers), past.path, bank
            )
        return hits

    def weights(self, learner: Learner) -> WeightsRecord:
        """Measure the learner's teachers on the training rows, and weigh them."""
        method, settings = learner.method, learner.method.distillation(self._distill(learner))
        past, frozen = self._past_targets(learner), self._frozen_of(learner)
        imbalance = imbalance_ratio(self.answer_counts)
        past_right = np.array([targets.is_right(self._ordered) for targets in past])
        answers = np.array([row.answer for row in self._ordered])

        def over(answer: str) -> WeightsRecord:
            """The weights from the rows that have this answer, or from all if it is empty."""
            rows = answers == answer if answer else slice(None)
            accuracies = [
                teacher.accuracy_by_answer.get(answer, teacher.accuracy) for teacher in frozen
            ]
            evidence = Evidence(
                acc_past=float(past_right[:, rows].mean()) if past else None,
                acc_llm=fmean(accuracies) if frozen else None,
                imbalance=imbalance,
            )
            weights = Weights()
            if learner.step > 1:
                weights = method.weights(evidence, settings, learner.options)
            beta_i = weights.beta / max(1, len(past))
            found = {**asdict(weights), "beta_i": beta_i, **asdict(evidence)}
            if len(frozen) > 1:
                for n, share in enumerate(shares_by_accuracy(accuracies), 1):
                    found |= {f"chi_{n}": share * weights.chi, f"acc_llm_{n}": accuracies[n - 1]}
            # Rounded, so that the last bit of a logarithm does not differ between machines.
            return {name: round(value, 12) for name, value in found.items() if value is not None}

        record = over("")
        if settings.per_class and (past or frozen):
            record["by_answer"] = {name: over(name) for name in np.unique(answers).tolist()}
        return record

    def seal(self, learner: Learner, weights: WeightsRecord) -> str:
        """A digest of the weights and of all that they come from, to tell if they are stale."""
        frozen = self._frozen_stores if self._frozen_of(learner) else ()
        held_out = [stores.validation for stores in frozen if stores.validation]
        teachers = [[stores.train.checksum, stores.spelled] for stores in frozen]
        teachers += [[store.checksum] for store, _ in held_out]
        measured = [row for _, rows in held_out for row in rows]
        rows = [[r.key, r.answer, *r.also_accepted] for r in (*self._ordered, *measured)]
        past = [Store(past.path).checksum for past in self._past(learner, self._ordered)]
        settings = [learner.options.model_dump(), self._distill(learner).model_dump()]
        code = [learner.method.code(), VERSIONS["weights"]]
        return digest([weights, code, settings, self.answer_counts, rows, teachers, past])

    def run(self, learner: Learner, weights: WeightsRecord) -> Run:
        """The run in which the learner's teachers have these weights."""
        method, past, frozen = learner.method, self._past_targets(learner), self._frozen_of(learner)
        teachers = [(self._by_row(weights, "beta_i"), targets) for targets in past]
        for n, teacher in enumerate(frozen, 1):
            targets = replace(teacher.targets, logits=method.vlm_matrix(teacher.targets.logits))
            share = "chi" if len(frozen) == 1 else f"chi_{n}"
            teachers.append((self._by_row(weights, share), targets))
        training = method.training(self.training, learner.options)
        rate = training.rate
        if learner.step > 1 and not self.has_task_rate:
            rate *= learner.options.rate_factor
        old_tasks = self._old_tasks if method.reads_old_rows else []
        old_rows = in_fixed_order(row for rows, _ in old_tasks for row in rows)
        features = [self.features, *(Features(file) for _, file in old_tasks)]
        feature_values = [file.imported_checksum for file in features]
        taught = self._transfer_of(learner)
        if taught and self.features.imported_checksum:
            feature_values.append(Features(taught.features).imported_checksum)
        rehearsals = {
            step: Rehearsal(past.rows, self._targets(past, learner), past.restyling)
            for step, past in self._rehearsed(learner).items()
        }
        has_top = "top" in self.features.encoder
        is_guided = self.student.kind in POOLING_KINDS and self.features.has_grid
        return Run(
            method=method,
            options=learner.options,
            seed=learner.seed,
            step=learner.step,
            rows=[*self._ordered, *old_rows],
            features=[file.path.resolve() for file in features],
            encoder=self.features.description,
            feature_values=feature_values,
            views=[
                Features(file).fingerprint for file in view_files(self.features_file, self.views)
            ],
            student=self.student,
            training=training.model_copy(update={"rate": rate}),
            distill=method.distillation(self._distill(learner)),
            parent=self._parent(learner),
            by_frame=goes_by_frame(self.student, has_top),
            box_weight=training.box_weight if is_guided else 0.0,
            pretrained=self._pretrained() if has_top and learner.step == 1 else None,
            alpha=weights["alpha"],
            teachers=teachers,
            rehearsals=rehearsals,
            transfer=taught,
            validation=self._validation(training),
        )

    @cached_property
    def features(self) -> Features:
        features = Features(self.features_file)
        features.positions([row.image_key for row in self.rows])
        return features

    @cached_property
    def _ordered(self) -> list[Row]:
        return in_fixed_order(self.rows)

    @cached_property
    def _with_unlabelled(self) -> tuple[list[Row], list[Features]]:
        """The training rows and the unlabelled frames, and the files that have their features."""
        frames, file = self.unlabelled()
        if not frames:
            return self._ordered, [self.features]
        features = Features(file)
        features.positions([row.image_key for row in frames])
        return [*self._ordered, *in_fixed_order(frames)], [self.features, features]

    @cached_property
    def _old_tasks(self) -> Sequence[EncodedRows]:
        return self.old_tasks()

    @cached_property
    def _frozen_stores(self) -> Sequence[TeacherStores]:
        return self.frozen_teachers()

    def _pretrained(self) -> EncoderSpec:
        """The encoder whose trunk made the features."""
        encoder = self.encoder()
        if not isinstance(encoder, EncoderSpec) or encoder.fingerprint != self.features.fingerprint:
            raise LogitbankError(
                f"{self.features.path} holds the states of an encoder's trunk, whose top is needed "
                "too. Name that encoder under `features`, and run `logitbank cache-features`."
            )
        return encoder

    def _distill(self, learner: Learner) -> DistillSettings:
        return learner.options.distill_over(self.distill)

    def _frozen_of(self, learner: Learner) -> list[CachedTeacher]:
        method = learner.method
        if not method.uses_vlm or learner.step == 1:
            return []
        if (reading := self._distill(learner)) not in self._readings:
            self._readings[reading] = [
                read_teacher(stores, self.rows, reading) for stores in self._frozen_stores
            ]
        if not (frozen := self._readings[reading]):
            raise LogitbankError(
                f"The method {method.name} takes a frozen teacher, such as a VLM, at step "
                f"{learner.step}."
            )
        for teacher in frozen:
            if teacher.fault and not method.takes_flat_vlm:
                raise LogitbankError(
                    f"{teacher.store.teacher['name']}, a teacher of step {learner.step}, "
                    f"{teacher.fault}, so it has nothing to teach. Choose another, import each "
                    "row's own scores, or list only methods that need none, such as `no-llm`."
                )
        return frozen

    def _validation(self, training: TrainSettings) -> Sequence[Validation]:
        if training.keep == "best" and not self.validation:
            raise LogitbankError(NO_VALIDATION)
        return self.validation if training.validates else ()

    def _transfer_of(self, learner: Learner) -> Transfer | None:
        if not (source := learner.method.transfer_source):
            return None
        cached = self._taught_transfer if source == "teachers" else self._untaught_transfer
        temperature = getattr(learner.options, "temperature", self._distill(learner).temperature)
        return cached.for_run(source, temperature)

    @cached_property
    def _untaught_transfer(self) -> CachedTransfer:
        if not self.transfer_rows:
            raise LogitbankError("The method needs the transfer rows.")
        return CachedTransfer(*self.transfer_rows())

    @cached_property
    def _taught_transfer(self) -> CachedTransfer:
        cached = self._untaught_transfer
        teachers = [
            (read_transfer_teacher(stores, self.rows), stores.transfer)
            for stores in (self.transfer_teachers() if cached.rows else ())
            if stores.transfer
        ]
        return replace(cached, teachers=teachers)

    def _by_row(self, weights: WeightsRecord, name: str) -> Values:
        by_answer = weights.get("by_answer", {})
        values = [by_answer.get(row.answer, weights)[name] for row in self._ordered]
        return np.array(values, np.float32)

    def _student_at(self, learner: Learner, step: int) -> Checkpoint:
        return Checkpoint(learner.students[step - 1], self.student)

    def _past(self, learner: Learner, rows: Sequence[Row]) -> list[PastStore]:
        return [
            PastStore(learner.stores / f"step-{n}.zarr", self._student_at(learner, n), rows)
            for n in learner.method.past_steps(learner.step)
        ]

    def _rehearsed(self, learner: Learner) -> dict[int, PastStore]:
        """By step, each past student's logits on the rows that the method asks it about."""
        method, stores = learner.method, {}
        for step in method.rehearsal_steps(learner.step):
            student = self._student_at(learner, step)
            given, files = self._with_unlabelled if method.restyles else (self._ordered, [])
            if rows := method.rehearsal(given, student, learner.options):
                name = "rehearsal" if step == learner.step - 1 else f"rehearsal-{step}"
                restyling = Restyling.of(student, rows, files) if method.restyles else None
                stores[step] = PastStore(learner.stores / f"{name}.zarr", student, rows, restyling)
        return stores

    def _past_targets(self, learner: Learner) -> list[Targets]:
        return [self._targets(past, learner) for past in self._past(learner, self._ordered)]

    def _targets(self, past: PastStore, learner: Learner) -> Targets:
        if past.path in self._read:
            return self._read[past.path]
        store = Store(past.path)
        store.verify()
        if store.fingerprint != digest(past.spec_on(self.features).recipe):
            raise LogitbankError(
                f"{past.path} was made by another student. "
                f"Run `logitbank cache-teacher --step {learner.step}`."
            )
        logits = matrix_of(store, [row.key for row in past.rows], store.labels, "logits")
        return self._read.setdefault(past.path, Targets(store.labels, logits))

    def _parent(self, learner: Learner) -> Checkpoint | None:
        if not learner.students:
            return None
        parent = Checkpoint(learner.students[-1].resolve(), self.student)
        parent.require_encoder(self.features)
        if parent.settings != self.student:
            raise LogitbankError(
                f"{parent.folder} has other student settings or code. Run `dvc repro`."
            )
        return parent
