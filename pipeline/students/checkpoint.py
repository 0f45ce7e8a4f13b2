"""A trained student on disk."""

import json
from pathlib import Path
from typing import Any

from safetensors import safe_open

from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.trained_model import ENCODER_FOLDER, TrainedModel
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.settings import StudentSettings

WEIGHTS = "model.safetensors"
METHOD_STATE = "carried.safetensors"


class Checkpoint(TrainedModel):
    kind, weights, command, noun = "student", WEIGHTS, "train-student", "a student"
    members = frozenset({"student.json", WEIGHTS, METHOD_STATE, ENCODER_FOLDER})

    def __init__(self, folder: Path | str) -> None:
        super().__init__(folder)
        self.settings = StudentSettings(**self.about["student"])
        self.encoder_fingerprint: str = self.about["features"]["fingerprint"]

    @property
    def recipe(self) -> dict[str, Any]:
        """All that decides this student's logits. Equal students have equal recipes."""
        return {
            "weights": self.files[WEIGHTS],
            "student": self.about["student"],
            "answers": self.answers,
            "encoder": self.encoder_fingerprint,
        }

    def state_value(self, name: str) -> Any:
        """A value that the method packed into its state, read without torch."""
        with safe_open(self.file(METHOD_STATE), "numpy") as file:
            return json.loads(file.get_tensor(name).tobytes())

    def takes(self, encoder: dict[str, Any]) -> bool:
        """Whether this encoder has the weights and grid that the student was trained on.

        The version of our encoding may differ, as a frozen student cannot be trained again.
        """
        own = self.about["features"]["encoder"]
        aside = {"name", "revision", "encoding_version"} if own["kind"] != IMPORTED else set()
        return all(own.get(part) == encoder.get(part) for part in {*own, *encoder} - aside)

    def require_encoder(self, features: Features) -> None:
        if not self.takes(features.encoder):
            raise LogitbankError(
                f"{features.path} comes from another encoder than {self.folder} was trained on. "
                "Cache the features with the student's encoder, or train it again."
            )
