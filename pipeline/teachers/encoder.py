"""The frozen image encoder, which gives a student its patches."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from PIL import Image

from logitbank.cache.digests import DigestMemo
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import publishing
from logitbank.cache.trained_model import ENCODER_FOLDER
from logitbank.cache.values import Values
from logitbank.pipeline import defaults
from logitbank.pipeline.data.images import load_image
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.model_files import ModelFiles, short_name
from logitbank.pipeline.runtime.model_folder import require_inside
from logitbank.pipeline.teachers.base import CallSize
from logitbank.pipeline.versions import VERSIONS

if TYPE_CHECKING:
    from torch import Tensor

CONVOLUTIONAL = {"resnet", "regnet", "convnext", "convnextv2"}
TRANSFORMERS = {"dinov2", "dinov2_with_registers", "vit", "deit"}
# Width and height, as in the features that LMT++ was published with.
CONVOLUTIONAL_SIZE = (256, 300)
TRANSFORMER_SIZE = (224, 224)


@dataclass(frozen=True)
class EncoderSpec:
    """Banked like a teacher with one answer, whose cell is an image's patches."""

    files: ModelFiles
    grid: int
    quantity = "patches"
    call_size = CallSize(rows=8, gpu_rows=128)
    tolerance = 0.002
    reads_images = True

    @classmethod
    def find(
        cls,
        model: str = defaults.ENCODER,
        grid: int = defaults.GRID,
        memo: DigestMemo | None = None,
    ) -> Self:
        files, known = ModelFiles.find(model, memo), CONVOLUTIONAL | TRANSFORMERS
        if (kind := files.config.get("model_type")) not in known:
            raise LogitbankError(
                f"The encoder {model} is a {kind} model. Choose one of: {', '.join(sorted(known))}."
            )
        if "preprocessor_config.json" not in files.digests:
            raise LogitbankError(f"The encoder {model} has no preprocessor_config.json.")
        return cls(files, grid)

    @classmethod
    def saved_with(
        cls, model: Path, description: dict[str, Any], memo: DigestMemo | None = None
    ) -> Self:
        """The encoder that a trained model's folder describes, and may hold."""
        revision = description["revision"]
        name = description["name"] if revision else str(model / ENCODER_FOLDER)
        return cls(ModelFiles(name, revision, {}, description["files"], memo), description["grid"])

    @property
    def name(self) -> str:
        return short_name(self.files.name)

    @property
    def recipe(self) -> dict[str, Any]:
        return {
            "kind": "encoder",
            "files": self.files.digests,
            "grid": self.grid,
            "encoding_version": VERSIONS["encoding"],
        }

    @property
    def description(self) -> dict[str, Any]:
        """Enough to fetch it again."""
        return {"name": self.name, "revision": self.files.revision, **self.recipe}

    def load(self) -> "Encoder":
        return Encoder(self.files.fetch(), self.grid)


def include_encoder(model: Path, description: dict[str, Any], source: str) -> None:
    """Copy the encoder into a trained model's folder, if `source` is a folder."""
    is_local = description["kind"] != defaults.IMPORTED and not description["revision"]
    if is_local and Path(source).is_dir():
        with publishing(model / ENCODER_FOLDER) as draft:
            draft.mkdir()
            for name in description["files"]:
                copy = draft / require_inside(name, model)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(Path(source, name), copy)


class Encoder:
    def __init__(self, folder: Path, grid: int) -> None:
        import transformers

        from logitbank.pipeline.runtime.pretrained import load_model, load_processor

        self._grid, self._processor = grid, load_processor(folder)
        self._model = load_model(transformers.AutoModel, folder, unused="pooler.")

    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        return self.encode([load_image(row) for row in rows])[:, None].cpu().numpy()

    def encode(self, images: Sequence[Image.Image]) -> "Tensor":
        """Images × patches × width."""
        import torch

        config = self._model.config
        convolutional = config.model_type in CONVOLUTIONAL
        size = CONVOLUTIONAL_SIZE if convolutional else TRANSFORMER_SIZE
        # The processor would crop, and cut off the instruments at the edges.
        resized = [np.asarray(image.resize(size, Image.Resampling.BILINEAR)) for image in images]
        scaled = (np.stack(resized) / 255 - self._processor.image_mean) / self._processor.image_std
        pixels = torch.from_numpy(scaled).permute(0, 3, 1, 2).to(self._model.device, torch.float32)
        options = {"interpolate_pos_encoding": True} if config.model_type in ("vit", "deit") else {}
        with torch.inference_mode():
            states = self._model(pixel_values=pixels, **options).last_hidden_state
            if not convolutional:
                side = size[0] // config.patch_size
                states = states[:, -side * side :].mT.unflatten(2, (side, side))
            pooled = torch.nn.functional.adaptive_avg_pool2d(states, self._grid)
        return pooled.flatten(2).mT
