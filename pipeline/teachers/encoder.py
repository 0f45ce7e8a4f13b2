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
from logitbank.pipeline.data.views import view_of
from logitbank.pipeline.runtime.model_files import ModelFiles, short_name
from logitbank.pipeline.runtime.model_folder import CONFIG, read_settings, require_inside
from logitbank.pipeline.teachers.base import CallSize
from logitbank.pipeline.teachers.towers import IMAGE_TOWERS
from logitbank.pipeline.versions import VERSIONS, raised

if TYPE_CHECKING:
    from torch import Tensor

CONVOLUTIONAL = {"resnet", "regnet", "convnext", "convnextv2"}
TRANSFORMERS = {"dinov2", "dinov2_with_registers", "vit", "deit"}
ENCODERS = CONVOLUTIONAL | TRANSFORMERS | IMAGE_TOWERS.keys()
# Width and height, as in the features that LMT++ was published with.
CONVOLUTIONAL_SIZE = (256, 300)
TRANSFORMER_SIZE = (224, 224)


@dataclass(frozen=True)
class EncoderSpec:
    """Banked like a teacher with one answer, whose cell is an image's patches."""

    files: ModelFiles
    grid: int
    size: int | None = None  # the side that images are resized to, where it is not the usual one
    view: int = 0  # the number of an augmented view, which is encoded in place of the image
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
        size: int | None = None,
    ) -> Self:
        return cls.of(ModelFiles.find(model, memo), grid, size)

    @classmethod
    def of(cls, files: ModelFiles, grid: int, size: int | None = None) -> Self:
        model = files.name
        if (kind := files.config.get("model_type")) not in ENCODERS:
            raise LogitbankError(
                f"The encoder {model} is a {kind} model. "
                f"Choose one of: {', '.join(sorted(ENCODERS))}."
            )
        if kind not in IMAGE_TOWERS and "preprocessor_config.json" not in files.digests:
            raise LogitbankError(f"The encoder {model} has no preprocessor_config.json.")
        if not size or (size, size) == _usual_size(files.config):
            return cls(files, grid)
        if size % (patch := _patch_size(files.config)):
            raise LogitbankError(
                f"The encoder {model} has patches of {patch} pixels, so a size of {size} would cut "
                f"off the image's edge. Choose a multiple, such as {size + -size % patch}."
            )
        return cls(files, grid, size)

    @classmethod
    def saved_with(
        cls, model: Path, description: dict[str, Any], memo: DigestMemo | None = None
    ) -> Self:
        """The encoder that a trained model's folder describes, and may hold."""
        files = saved_files(model / ENCODER_FOLDER, description, memo)
        return cls(files, description["grid"], description.get("size"))

    @property
    def name(self) -> str:
        return short_name(self.files.name)

    @property
    def recipe(self) -> dict[str, Any]:
        return {
            "kind": "encoder",
            "files": self.files.digests,
            "grid": self.grid,
            **({"size": self.size} if self.size else {}),
            **({"view": self.view, **raised("views")} if self.view else {}),
            "encoding_version": VERSIONS["encoding"],
        }

    @property
    def description(self) -> dict[str, Any]:
        """Enough to fetch it again."""
        return {"name": self.name, "revision": self.files.revision, **self.recipe}

    def load(self) -> "Encoder":
        return Encoder(self.files.fetch(), self.grid, self.size, self.view)


def _usual_size(config: dict[str, Any]) -> tuple[int, int]:
    if config["model_type"] in IMAGE_TOWERS:
        side = config.get("vision_config", config).get("image_size", TRANSFORMER_SIZE[0])
        return side, side
    return CONVOLUTIONAL_SIZE if config["model_type"] in CONVOLUTIONAL else TRANSFORMER_SIZE


def _patch_size(config: dict[str, Any]) -> int:
    if tower := IMAGE_TOWERS.get(config["model_type"]):
        return config.get("vision_config", config).get("patch_size", tower.patch_size)
    return 1 if config["model_type"] in CONVOLUTIONAL else config.get("patch_size", 1)


def saved_files(copy: Path, description: dict[str, Any], memo: DigestMemo | None) -> ModelFiles:
    """An encoder's files on the hub, or else in the `copy` that a trained model holds."""
    revision = description["revision"]
    name = description["name"] if revision else str(copy)
    return ModelFiles(name, revision, {}, description["files"], memo)


def include_encoder(
    model: Path, description: dict[str, Any], source: str, folder: str = ENCODER_FOLDER
) -> None:
    """Copy the encoder into a trained model's folder, if `source` is a folder."""
    is_local = description["kind"] != defaults.IMPORTED and not description["revision"]
    if is_local and Path(source).is_dir():
        with publishing(model / folder) as draft:
            draft.mkdir()
            for name in description["files"]:
                copy = draft / require_inside(name, model)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(Path(source, name), copy)


class Encoder:
    def __init__(self, folder: Path, grid: int, size: int | None = None, view: int = 0) -> None:
        import transformers

        from logitbank.pipeline.runtime.pretrained import load_model, load_processor

        config, self._view = read_settings(folder / CONFIG), view
        self._grid, self._size = grid, (size, size) if size else _usual_size(config)
        if tower := IMAGE_TOWERS.get(config["model_type"]):
            self._mean, self._deviation = tower.pixel_statistics(folder)
        else:
            processor = load_processor(folder)
            self._mean, self._deviation = processor.image_mean, processor.image_std
        kind = getattr(transformers, tower.image_tower if tower else "AutoModel")
        self._model = load_model(kind, folder, unused="pooler.")
        # The others fit their positions to the image without being asked.
        must_ask = config["model_type"] in ("vit", "deit") or (tower and size)
        self._options = {"interpolate_pos_encoding": True} if must_ask else {}

    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        images = [load_image(row) for row in rows]
        if self._view:
            pairs = zip(images, rows, strict=True)
            images = [view_of(image, row.image_key, self._view) for image, row in pairs]
        return self.encode(images)[:, None].cpu().numpy()

    def encode(self, images: Sequence[Image.Image]) -> "Tensor":
        """Images × patches × width."""
        import torch

        config, size = self._model.config, self._size
        # The processor would crop, and cut off the instruments at the edges.
        resized = [np.asarray(image.resize(size, Image.Resampling.BILINEAR)) for image in images]
        scaled = (np.stack(resized) / 255 - self._mean) / self._deviation
        pixels = torch.from_numpy(scaled).permute(0, 3, 1, 2).to(self._model.device, torch.float32)
        with torch.inference_mode():
            states = self._model(pixel_values=pixels, **self._options).last_hidden_state
            if config.model_type not in CONVOLUTIONAL:
                side = size[0] // config.patch_size
                states = states[:, -side * side :].mT.unflatten(2, (side, side))
            pooled = torch.nn.functional.adaptive_avg_pool2d(states, self._grid)
        return pooled.flatten(2).mT
