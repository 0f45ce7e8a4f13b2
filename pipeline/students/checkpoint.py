"""A trained student on disk."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from safetensors import safe_open
from safetensors.numpy import load_file

from logitbank.cache.artifact import ENCODER_FOLDER, TEXT_ENCODER_FOLDER, TrainedModel
from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.values import Values
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.settings import STUDENT_KINDS, StudentSettings
from logitbank.pipeline.students.own import Architecture, OwnStudent, find_student

WEIGHTS = "model.safetensors"
METHOD_STATE = "carried.safetensors"
HELD_QUESTIONS = "questions.safetensors"


class Checkpoint(TrainedModel):
    """A student's folder: its description, its weights, and what its method hands on."""

    kind, weights, command, noun = "student", WEIGHTS, "train-student", "a student"
    members = frozenset(
        {"student.json", WEIGHTS, METHOD_STATE, HELD_QUESTIONS, ENCODER_FOLDER, TEXT_ENCODER_FOLDER}
    )

    def __init__(self, folder: Path | str, like: Architecture | None = None) -> None:
        """It runs none of the user's code, whose class comes from `like` if the settings match."""
        super().__init__(folder)
        student, text = self.about["student"], self.about["features"].get("text", {})
        self.settings: Architecture = (
            StudentSettings(**student)
            if student["kind"] in STUDENT_KINDS
            else OwnStudent(student["kind"], student["source"], student["settings"])
        )
        if like and like == self.settings:
            self.settings = like
        self.encoder_fingerprint: str = self.about["features"]["fingerprint"]
        self.text_encoder: dict[str, Any] | None = text.get("encoder")
        self.text_fingerprint: str | None = text.get("fingerprint")

    @classmethod
    def with_code(cls, folder: Path | str, code: Path | str | None) -> Self:
        """The checkpoint, with the class of a user's student loaded from a file or a folder."""
        checkpoint = cls(folder)
        stored = checkpoint.settings
        if code and isinstance(stored, OwnStudent):
            student, source = find_student(stored.kind, Path(code).expanduser())
            if source != stored.source:
                raise LogitbankError(
                    f"{folder} was trained with another version of {code}, or of a file that it "
                    "imports. Name the version that trained it, which Git may have."
                )
            checkpoint.settings = replace(stored, code=student)
        return checkpoint

    @property
    def recipe(self) -> dict[str, Any]:
        """All that decides this student's logits. Equal students have equal recipes."""
        return {
            "weights": self.files[WEIGHTS],
            "student": self.about["student"],
            "answers": self.answers,
            "encoder": self.encoder_fingerprint,
            **({"text_encoder": self.text_fingerprint} if self.text_fingerprint else {}),
        }

    def held_questions(self) -> dict[str, Values]:
        """By key, the features of the questions that its method will ask again."""
        return load_file(self.file(HELD_QUESTIONS)) if HELD_QUESTIONS in self.files else {}

    def state_value(self, name: str) -> Any:
        """A value that the method packed into its state, read without torch."""
        with safe_open(self.file(METHOD_STATE), "numpy") as file:
            return json.loads(file.get_tensor(name).tobytes())

    def takes(self, encoder: dict[str, Any]) -> bool:
        """Whether this encoder has the weights and grid that the student was trained on.

        The version of our encoding may differ, as a frozen student cannot be trained again.
        """
        return _are_alike(self.about["features"]["encoder"], encoder)

    def takes_text(self, encoder: dict[str, Any] | None) -> bool:
        """Whether the student was trained with this text encoder, or with none if it is None."""
        return _are_alike(self.text_encoder or {}, encoder or {})

    def require_encoder(self, features: Features) -> None:
        if not self.takes(features.encoder):
            raise LogitbankError(
                f"{features.path} comes from another encoder than {self.folder} was trained on. "
                "Cache the features with the student's encoder, or train it again."
            )
        if not self.takes_text(features.text.get("encoder")):
            used = f"the text encoder {self.text_encoder['name']}" if self.text_encoder else "none"
            raise LogitbankError(
                f"{features.path} and {self.folder} differ in their text encoder: the student was "
                f"trained with {used}. Cache the features in that way, or train it again."
            )


def _are_alike(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether two descriptions are of the same encoder, under whatever name."""
    aside = {"name", "revision", "encoding_version"} if one.get("kind") != IMPORTED else set()
    return all(one.get(part) == other.get(part) for part in {*one, *other} - aside)
