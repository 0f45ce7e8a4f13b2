"""A past student as a teacher."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from logitbank.cache.features import Features
from logitbank.cache.keys import digest
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.students.prototypes import RestyledFeatures, Restyling
from logitbank.pipeline.teachers.base import CallSize, Teacher, TeacherSpec
from logitbank.pipeline.versions import raised


@dataclass(frozen=True)
class StudentSpec(TeacherSpec):
    """A student's checkpoint, and the features file of the rows that it is to score."""

    checkpoint: Checkpoint
    features: Path
    features_key: str | None  # what tells these features from those that it was trained on
    restyling: Restyling | None = None
    call_size = CallSize(rows=256, gpu_rows=256, answers=2**31)
    reads_images = False

    @classmethod
    def on(cls, checkpoint: Checkpoint, features: Features) -> "StudentSpec":
        checkpoint.require_encoder(features)
        if (text := features.text.get("fingerprint")) != checkpoint.text_fingerprint:
            both = digest([features.fingerprint, features.imported_checksum, text])
            return cls(checkpoint, features.path, both)
        if features.fingerprint != checkpoint.encoder_fingerprint:
            return cls(checkpoint, features.path, features.fingerprint)
        return cls(checkpoint, features.path, features.imported_checksum)

    @property
    def name(self) -> str:
        return f"student of step {self.checkpoint.about['step']}"

    @property
    def recipe(self) -> dict[str, Any]:
        inputs = {**self.checkpoint.recipe, "features": self.features_key}
        inputs |= {"restyling": self.restyling.key} if self.restyling else {}
        return {"kind": "student", **inputs, **raised("inference")}

    def load(self) -> "PastStudent":
        features = RestyledFeatures(self.restyling) if self.restyling else Features(self.features)
        return PastStudent(self.checkpoint, features)


class PastStudent(Teacher):
    def __init__(self, checkpoint: Checkpoint, features: Features) -> None:
        from logitbank.pipeline.students.factory import load_student

        self._student, self._features = load_student(checkpoint), features
        self._held = checkpoint.held_questions()

    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        from logitbank.pipeline.students.factory import logits_of

        columns = self._student.columns(answers).tolist()
        return logits_of(self._student, rows, self._features, self._held)[:, columns]
