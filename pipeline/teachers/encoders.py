"""The frozen encoders, which give a student its patches and its questions' features."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from PIL import Image

from logitbank.cache.artifact import ENCODER_FOLDER, TEXT_ENCODER_FOLDER
from logitbank.cache.digests import DigestMemo
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import publishing
from logitbank.cache.values import Values
from logitbank.pipeline import defaults
from logitbank.pipeline.data.images.stills import load_image, view_of
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.model_files import ModelFiles, short_name
from logitbank.pipeline.runtime.model_folder import (
    CONFIG,
    image_settings,
    other_settings,
    read_settings,
    require_inside,
)
from logitbank.pipeline.runtime.processors import CORRECTIONS, corrections_entry, needs_lower_case
from logitbank.pipeline.teachers.base import CallSize, Teacher, TeacherSpec
from logitbank.pipeline.versions import VERSIONS, raised

if TYPE_CHECKING:
    from torch import Tensor

CONVOLUTIONAL = {"resnet", "regnet", "convnext", "convnextv2"}
TRANSFORMERS = {"dinov2", "dinov2_with_registers", "vit", "deit"}
# Width and height, as in the features that LMT++ was published with.
CONVOLUTIONAL_SIZE = (256, 300)
TRANSFORMER_SIZE = (224, 224)
BERT_KIN = {
    *("albert", "bert", "camembert", "deberta", "deberta-v2", "distilbert", "electra"),
    *("modernbert", "mpnet", "roberta", "xlm-roberta"),
}
FAST_TOKENIZER = "tokenizer.json"
VOCABULARIES = (FAST_TOKENIZER, "vocab.txt", "vocab.json", ".model")


@dataclass(frozen=True)
class Family:
    """What is needed to load one tower of a contrastive model by itself."""

    image_tower: str  # the classes in transformers
    text_tower: str
    # For files that leave out what is at transformers' default.
    patch_size: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


CLIP = Family(
    "CLIPVisionModel",
    "CLIPTextModel",
    patch_size=32,
    mean=(0.48145466, 0.4578275, 0.40821073),
    deviation=(0.26862954, 0.26130258, 0.27577711),
)
SIGLIP = Family(
    "SiglipVisionModel", "SiglipTextModel", patch_size=16, mean=3 * (0.5,), deviation=3 * (0.5,)
)
# By `model_type`: a whole model, or one tower that was saved by itself.
IMAGE_TOWERS = {
    "clip": CLIP,
    "clip_vision_model": CLIP,
    "siglip": SIGLIP,
    "siglip_vision_model": SIGLIP,
}
TEXT_TOWERS = {"clip": CLIP, "clip_text_model": CLIP, "siglip": SIGLIP, "siglip_text_model": SIGLIP}
ENCODERS = CONVOLUTIONAL | TRANSFORMERS | IMAGE_TOWERS.keys()


@dataclass(frozen=True)
class _FrozenSpec(TeacherSpec):
    """An encoder of either kind. It is banked like a teacher with one answer."""

    files: ModelFiles
    tolerance = 0.002

    @property
    def name(self) -> str:
        return short_name(self.files.name)

    @property
    def description(self) -> dict[str, Any]:
        """What a features file records of it, which is enough to fetch it again."""
        return {"name": self.name, "revision": self.files.revision, **self.recipe}


@dataclass(frozen=True)
class EncoderSpec(_FrozenSpec):
    """An image encoder, whose cell is an image's patches."""

    grid: int
    size: int | None = None  # the side that images are resized to, where it is not the usual one
    view: int = 0  # the number of an augmented view, which is encoded in place of the image
    quantity = "patches"
    call_size = CallSize(rows=8, gpu_rows=128)

    @classmethod
    def find(
        cls,
        model: str,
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
        files = _saved_files(model / ENCODER_FOLDER, description, memo)
        return cls(files, description["grid"], description.get("size"))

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


def _saved_files(copy: Path, description: dict[str, Any], memo: DigestMemo | None) -> ModelFiles:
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


class Encoder(Teacher):
    def __init__(self, folder: Path, grid: int, size: int | None, view: int) -> None:
        import transformers

        from logitbank.pipeline.runtime.pretrained import load_model, load_processor

        config, self._view = read_settings(folder / CONFIG), view
        self._grid, self._size = grid, (size, size) if size else _usual_size(config)
        if tower := IMAGE_TOWERS.get(config["model_type"]):
            # Read without the processor, which needs a tokenizer.
            saved = image_settings(other_settings(folder))
            self._mean = saved.get("image_mean", tower.mean)
            self._deviation = saved.get("image_std", tower.deviation)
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


@dataclass(frozen=True)
class TextEncoderSpec(_FrozenSpec):
    """A text encoder, whose cell is a question's vector."""

    # Whether questions are put in lower case. A trained student keeps what it was trained with.
    lower_case: bool = False
    quantity = "question"
    call_size = CallSize(rows=64, gpu_rows=512)

    @classmethod
    def find(cls, model: str, memo: DigestMemo | None = None) -> Self:
        files, known = ModelFiles.find(model, memo), BERT_KIN | TEXT_TOWERS.keys()
        if (kind := files.config.get("model_type")) not in known:
            raise LogitbankError(
                f"The text encoder {model} is a {kind} model. "
                f"Choose one of: {', '.join(sorted(known))}."
            )
        if not any(name.endswith(VOCABULARIES) for name in files.digests):
            raise LogitbankError(
                f"The text encoder {model} has no tokenizer. Save one into its folder."
            )
        return cls(files, needs_lower_case(files))

    @classmethod
    def saved_with(
        cls, model: Path, description: dict[str, Any], memo: DigestMemo | None = None
    ) -> Self:
        """The text encoder that a trained model's folder describes, and may hold."""
        files = _saved_files(model / TEXT_ENCODER_FOLDER, description, memo)
        return cls(files).cased_as(description)

    def cased_as(self, description: dict[str, Any] | None) -> Self:
        """The encoder that cases questions as the described one did, if a student had one."""
        if not description:
            return self
        return replace(self, lower_case="lower_case" in description.get(CORRECTIONS, {}))

    @property
    def recipe(self) -> dict[str, Any]:
        return {
            "kind": "text-encoder",
            "files": self.files.digests,
            "encoding_version": VERSIONS["text-encoding"],
            **corrections_entry(lower_case=self.lower_case),
        }

    def load(self) -> "TextEncoder":
        return TextEncoder(self.files.fetch(), self.lower_case)


class TextEncoder(Teacher):
    def __init__(self, folder: Path, lower_case: bool) -> None:
        import transformers

        from logitbank.pipeline.runtime.pretrained import load_config, load_model, load_tokenizer

        self._lower_case = lower_case
        self._tower = TEXT_TOWERS.get(load_config(folder).model_type)
        # SigLIP's tokenizer class needs sentencepiece, and its tokenizer.json does not.
        by_file = self._tower is SIGLIP and (folder / FAST_TOKENIZER).is_file()
        loader = transformers.PreTrainedTokenizerFast if by_file else transformers.AutoTokenizer
        self._tokenizer = load_tokenizer(loader, folder)
        kind = getattr(transformers, self._tower.text_tower if self._tower else "AutoModel")
        self._model = load_model(kind, folder, unused="pooler.")

    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        return self.encode([row.question for row in rows])[:, None].cpu().numpy()

    def encode(self, questions: Sequence[str]) -> "Tensor":
        """Questions × width: a tower's pooled output, or else the mean of the tokens' states."""
        import torch

        # RoBERTa and its kin never use their first two positions.
        positions = self._model.config.max_position_embeddings - (0 if self._tower else 2)
        # SigLIP was trained on texts padded to full length, with no mask, and reads the last token.
        is_padded = self._tower is SIGLIP
        tokens = self._tokenizer(
            [text.lower() if self._lower_case else text for text in questions],
            padding="max_length" if is_padded else "longest",
            padding_side="right",
            truncation=True,
            max_length=positions,
            return_attention_mask=True,
            return_tensors="pt",
        ).to(self._model.device)
        mask = None if is_padded else tokens["attention_mask"]
        with torch.inference_mode():
            output = self._model(input_ids=tokens["input_ids"], attention_mask=mask)
        if self._tower:
            return output.pooler_output
        present = tokens["attention_mask"][..., None]
        return (output.last_hidden_state * present).sum(1) / present.sum(1).clamp(min=1)
