"""A trained student on disk: safetensors, and a JSON file that describes and checksums them."""

import json
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from logitbank.cache.errors import DamageError, LogitbankError
from logitbank.cache.files import (
    checksums,
    publishing,
    read_sealed,
    require_checksum,
    write_sealed,
)
from logitbank.pipeline.settings import StudentSettings

if TYPE_CHECKING:
    from logitbank.cache.features import Features

FORMAT_VERSION = 1
ABOUT = "student.json"
WEIGHTS = "model.safetensors"
CARRIED = "carried.safetensors"
log = logging.getLogger(__name__)


class Checkpoint:
    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        if not self.folder.is_dir():
            raise LogitbankError(f"There is no student at {folder}. Run `logitbank train-student`.")
        self.about = read_sealed(self.folder / ABOUT, FORMAT_VERSION)
        self.files: dict[str, str] = self.about["files"]
        self.answers: list[str] = self.about["answers"]
        self.settings = StudentSettings(**self.about["student"])
        self.encoder_fingerprint: str = self.about["features"]["fingerprint"]
        self.run: str = self.about["run"]

    @property
    def recipe(self) -> dict[str, Any]:
        """All that decides this student's logits. Equal students have equal recipes."""
        return {
            "weights": self.files[WEIGHTS],
            "student": self.about["student"],
            "answers": self.answers,
            "encoder": self.encoder_fingerprint,
        }

    def file(self, name: str) -> Path:
        require_checksum(self.folder / name, self.files[name])
        return self.folder / name

    def carried_json(self, name: str) -> Any:
        """A value that the method packed into its state, read without torch."""
        with safe_open(self.file(CARRIED), "numpy") as file:
            return json.loads(file.get_tensor(name).tobytes())

    def problems(self) -> Iterator[DamageError]:
        for name in self.files:
            try:
                self.file(name)
            except DamageError as problem:
                yield problem

    def require_encoder(self, features: "Features") -> None:
        if features.fingerprint != self.encoder_fingerprint:
            raise LogitbankError(
                f"{features.path} comes from another encoder than {self.folder} was trained on. "
                "Cache the features with the student's encoder, or train it again."
            )

    def copy_to(self, folder: Path) -> None:
        with publishing(folder) as draft:
            draft.mkdir()
            for file in [*map(self.file, self.files), self.folder / ABOUT]:
                shutil.copyfile(file, draft / file.name)


def describe(draft: Path, about: dict[str, Any]) -> None:
    """Finish a checkpoint whose tensors have been written."""
    record = {"format": "logitbank.student", **about, "files": checksums(draft)}
    write_sealed(draft / ABOUT, record, FORMAT_VERSION)


def whole_checkpoint(folder: Path) -> Checkpoint | None:
    """The checkpoint in `folder`, or None if it is absent or damaged."""
    if not folder.is_dir():
        return None
    try:
        checkpoint = Checkpoint(folder)
        for problem in checkpoint.problems():
            raise problem
    except DamageError as problem:
        log.warning("Passing over a damaged student: %s", problem.finding)
        return None
    return checkpoint
