"""Asking a trained student about a new image."""

import shutil
from pathlib import Path
from typing import Any

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import publishing
from logitbank.pipeline.data.images import open_image
from logitbank.pipeline.data.rows import tidy
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.runtime.model_files import ModelFiles
from logitbank.pipeline.runtime.model_folder import require_inside
from logitbank.pipeline.runtime.process import borrowed_process
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.teachers.encoder import EncoderSpec

# Where a checkpoint carries an encoder that came from a folder, and so cannot be fetched by name.
ENCODER_FOLDER = "encoder"


def include_encoder(checkpoint: Path, encoder: dict[str, Any], source: str) -> None:
    if encoder["kind"] != IMPORTED and not encoder["revision"] and Path(source).is_dir():
        with publishing(checkpoint / ENCODER_FOLDER) as draft:
            draft.mkdir()
            for name in encoder["files"]:
                copy = draft / require_inside(name, checkpoint)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(Path(source, name), copy)


def encoder_of(checkpoint: Path, encoder: dict[str, Any], bank: Bank | None = None) -> EncoderSpec:
    name = encoder["name"] if encoder["revision"] else str(checkpoint / ENCODER_FOLDER)
    files = ModelFiles(name, encoder["revision"], {}, encoder["files"])
    return EncoderSpec(files, encoder["grid"], bank)


class Model:
    """A student and its frozen encoder, from a checkpoint folder alone."""

    @borrowed_process()
    def __init__(self, folder: Path | str) -> None:
        from logitbank.pipeline.students.loading import load_student

        checkpoint = Checkpoint(folder)
        encoder = checkpoint.about["features"]["encoder"]
        if encoder["kind"] == IMPORTED:
            raise LogitbankError(
                f"{folder} was trained on imported features, so it cannot see an image."
            )
        self._encoder = encoder_of(checkpoint.folder, encoder).load()
        self._student = load_student(checkpoint)

    @borrowed_process()
    def ask(self, image: Path | str, question: str) -> dict[str, float]:
        """Each answer's probability, the likeliest first."""
        import torch

        if not question.strip():
            raise LogitbankError("The question is empty.")
        patches = self._encoder.encode([open_image(Path(image))])
        with torch.no_grad():
            chances = self._student(patches, [tidy(question)])[0].softmax(0).tolist()
        ranked = sorted(zip(self._student.answers, chances, strict=True), key=lambda pair: -pair[1])
        return dict(ranked)
