"""Transfer rows: a task's frames paired with its questions, where no true answer is known."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import bytes_digest, digest
from logitbank.cache.store import Store
from logitbank.pipeline.data.rows import Row, by_frame, in_fixed_order
from logitbank.pipeline.settings import DistillSettings
from logitbank.pipeline.teachers.fitted import FITTED
from logitbank.pipeline.training.targets import CachedTeacher, Targets
from logitbank.pipeline.weights import shares_by_accuracy


@dataclass(frozen=True)
class Transfer:
    """The rows, in fixed order, and each teacher's share and logits for them."""

    rows: Sequence[Row]
    features: Path  # the student's, of all these rows
    temperature: float
    # With none, the student is to label the rows for itself.
    teachers: Sequence[tuple[float, Targets]] = ()

    @property
    def key(self) -> str:
        teachers = [
            [share, list(targets.answers), bytes_digest(targets.logits.tobytes())]
            for share, targets in self.teachers
        ]
        return digest([[row.key for row in self.rows], self.temperature, teachers])


@dataclass(frozen=True)
class CachedTransfer:
    """A step's transfer rows, with what is cached for them."""

    rows: Sequence[Row]
    features: Path
    # Each teacher, as it did on the labelled rows, and its store of the transfer rows.
    teachers: Sequence[tuple[CachedTeacher, Store]] = ()

    @cached_property
    def targets(self) -> list[tuple[float, Targets]]:
        """The teachers share the weight by their accuracies, as they share χ."""
        for teacher, _ in self.teachers:
            if teacher.fault:
                name = teacher.store.teacher["name"]
                raise LogitbankError(f"{name} {teacher.fault}, so it has nothing to teach.")
        shares = shares_by_accuracy([teacher.accuracy for teacher, _ in self.teachers])
        return [
            (round(share, 12), teacher.targets_for(store, self.rows))
            for share, (teacher, store) in zip(shares, self.teachers, strict=True)
        ]

    def for_run(self, source: str, temperature: float) -> Transfer | None:
        """`source` is the method's `transfer_source`."""
        if not self.rows:
            return None
        is_taught = source == "teachers"
        if is_taught and not self.teachers:
            raise LogitbankError("The transfer rows need a frozen teacher, at every step.")
        targets = self.targets if is_taught else []
        return Transfer(self.rows, self.features.resolve(), temperature, targets)


def transfer_reading(kind: str) -> DistillSettings:
    """How a teacher of this kind is read. One that was not fitted to the task is helped to it."""
    if kind == FITTED:
        return DistillSettings()
    return DistillSettings(transform="centred", candidates="question", calibrate=True)


def transfer_rows(train: Sequence[Row], unlabelled: Sequence[Row], count: int) -> list[Row]:
    """Each frame with up to `count` of the training rows' questions, and any that it came with.

    The unlabelled frames are paired, and the training frames too. Labelled pairs are left out.
    """
    asked = Counter(row.question for row in train)
    questions, labelled, pairs = sorted(asked), {row.key for row in train}, []
    rates = np.array([asked[question] for question in questions])
    # NumPy promises never to change this generator.
    chance = np.random.RandomState()
    for frame in by_frame([*train, *unlabelled]):
        # Seeded by each frame, so that a new frame moves no other's pairs.
        chance.seed(int(frame[0].image_key[:8], 16))
        # A race at each question's rate draws different ones, each as likely as it is common.
        first = (chance.standard_exponential(len(rates)) / rates).argsort()[:count]
        pairs += [
            replace(frame[0], question=question, answer="", box=None)
            for question in {*(questions[n] for n in first), *(row.question for row in frame)}
            - {""}
        ]
    return in_fixed_order(row for row in pairs if row.key not in labelled)
