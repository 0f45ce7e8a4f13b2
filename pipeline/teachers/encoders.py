"""The frozen encoders, which give a student its patches and its questions' features."""

import logging
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from PIL import Image

from logitbank.cache.artifact import ENCODER_FOLDER, TEXT_ENCODER_FOLDER
from logitbank.cache.digests import DigestMemo
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import publishing
from logitbank.cache.values import Values
from logitbank.pipeline import defaults
from logitbank.pipeline.data.images.prefetcher import Pixels, Prefetcher
from logitbank.pipeline.data.images.stills import view_of
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.portable.images import pixels_of
from logitbank.pipeline.runtime.model_files import ModelFiles, short_name
from logitbank.pipeline.runtime.model_folder import (
    OPEN_CLIP,
    TIMM,
    image_settings,
    require_inside,
    settings_of,
)
from logitbank.pipeline.runtime.own_code import blaming
from logitbank.pipeline.runtime.processors import CORRECTIONS, corrections_entry, needs_lower_case
from logitbank.pipeline.settings import TopShape
from logitbank.pipeline.teachers.base import CallSize, Teacher, TeacherSpec
from logitbank.pipeline.teachers.encoder_kinds import (
    IMAGE_TOWERS,
    SIGLIP,
    TEXT_TOWERS,
    Side,
    Size,
    as_side,
    as_size,
    is_image_encoder,
    patch_size,
    top_shape,
    trained_size,
    unnamed_size,
)
from logitbank.pipeline.teachers.own import is_own_file
from logitbank.pipeline.versions import VERSIONS, raised

if TYPE_CHECKING:
    from torch import Tensor, nn

BERT_KIN = {
    *("albert", "bert", "camembert", "deberta", "deberta-v2", "distilbert", "electra"),
    *("modernbert", "mpnet", "roberta", "xlm-roberta"),
}
# How far two machines' features may differ on average, by rounding alone.
TOLERANCES = {"float32": 0.002, "mixed": 0.1}
FAST_TOKENIZER = "tokenizer.json"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _FrozenSpec(TeacherSpec):
    """An encoder of either kind. It is banked like a teacher with one answer."""

    files: ModelFiles

    @property
    def tolerance(self) -> float:
        return TOLERANCES["float32"]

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
    size: Side | None = None  # that images are resized to, where it is not `unnamed_size`
    view: int = 0  # the number of an augmented view, which is encoded in place of the image
    top: TopShape | None = None  # the last blocks, which are left out here for a student to tune
    precision: str = "float32"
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
        if is_own_file(model):
            raise LogitbankError(f"{model} is code, and a grounding model's encoder cannot be.")
        return cls.of(ModelFiles.find(model, memo), grid, size)

    @classmethod
    def of(cls, files: ModelFiles, grid: int, size: int | None = None) -> Self:
        model, config, kind = files.name, files.config, files.config["model_type"]
        if not is_image_encoder(files):
            raise LogitbankError(
                f"The encoder {model} is a {kind} model. Choose a vision backbone, or a model of "
                "CLIP, SigLIP, timm or open_clip."
            )
        if not (kind in (*IMAGE_TOWERS, TIMM, OPEN_CLIP) or image_settings(files.other_settings)):
            raise LogitbankError(f"The encoder {model} has no preprocessor_config.json.")
        if (wanted := as_size(size) if size else trained_size(files)) == unnamed_size(config):
            return cls(files, grid)
        if size and size % (patch := patch_size(config)):
            raise LogitbankError(
                f"The encoder {model} has patches of {patch} pixels, so a size of {size} would cut "
                f"off the image's edge. Choose a multiple, such as {size + -size % patch}."
            )
        return cls(files, grid, as_side(wanted))

    @classmethod
    def saved_with(
        cls, model: Path, description: dict[str, Any], memo: DigestMemo | None = None
    ) -> Self:
        """The encoder that a trained model's folder describes, and may hold."""
        files = _saved_files(model / ENCODER_FOLDER, description, memo)
        top = TopShape(**description["top"]) if "top" in description else None
        spec = cls(files, description["grid"], description.get("size"), top=top)
        if "precision" not in description:
            return spec
        from logitbank.pipeline.runtime.kernels import is_quick

        # A student must answer on any machine, and takes the exact features too.
        return spec.at(description["precision"]) if is_quick(description["precision"]) else spec

    def at(self, precision: str) -> Self:
        if precision not in TOLERANCES:
            raise LogitbankError(
                f"The encoder {self.name} runs in float32 or mixed, not in {precision}."
            )
        return replace(self, precision=precision)

    def with_tuned(self, blocks: int) -> Self:
        """The encoder's trunk, if this many of its blocks are to be tuned."""
        return replace(self, top=top_shape(self.files, blocks)) if blocks else self

    def as_used_by(self, description: dict[str, Any], size: int | None = None) -> Self:
        """The encoder for a student that goes on from one with the described features.

        Before release 0.3.0 a ViT got 224 pixels, whatever it was trained for. Such a student keeps
        that size, unless the user has set a `size`.
        """
        is_same = description.get("files") == self.files.digests
        if size or not (self.size and is_same) or "size" in description:
            return self
        log.warning(
            "Warning: %s was trained for %s pixels, but keeps the size of the earlier steps.",
            self.name,
            self.size,
        )
        return replace(self, size=None)

    @property
    def recipe(self) -> dict[str, Any]:
        entries = encoding_entries(self.grid, self.size, self.view)
        top = {"top": self.top.model_dump()} if self.top else {}
        rounded = {} if self.precision == "float32" else {"precision": self.precision}
        return {"kind": "encoder", "files": self.files.digests, **entries, **top, **rounded}

    @property
    def tolerance(self) -> float:
        return TOLERANCES[self.precision]

    def check(self, rows: Sequence[Row], answers: Sequence[str]) -> None:
        if (kind := self.files.config["model_type"]) in (TIMM, OPEN_CLIP):
            from logitbank.pipeline.runtime.other_libraries import require_library

            require_library(kind, self.name)

    def load(self) -> "Encoder":
        from logitbank.pipeline.runtime.device import say_loaded
        from logitbank.pipeline.runtime.kernels import require_quick
        from logitbank.pipeline.teachers.backbones import load_backbone

        require_quick(self.precision)
        config = settings_of(folder := self.files.fetch())
        size = as_size(self.size) if self.size else unnamed_size(config)
        with blaming(f"Loading the encoder {self.name}"):
            network = load_backbone(folder, config, size, self._tuned_blocks, self.precision)
        say_loaded(self.name)
        return Encoder(self.name, network, size, self.grid, self.view, self.precision)

    def top_weights(self) -> dict[str, "Tensor"]:
        """The pretrained weights of its top, as a student's `Top` names them."""
        from logitbank.pipeline.teachers.backbones import load_top_weights

        folder = self.files.fetch()
        with blaming(f"Loading the encoder {self.name}"):
            return load_top_weights(folder, settings_of(folder), self._tuned_blocks)

    @property
    def _tuned_blocks(self) -> int:
        return self.top.blocks if self.top else 0


def encoding_entries(grid: int, size: Side | None, view: int) -> dict[str, Any]:
    """What the recipe of any image encoder says of how it is run."""
    return {
        "grid": grid,
        **({"size": size} if size else {}),
        **({"view": view, **raised("views")} if view else {}),
        "encoding_version": VERSIONS["encoding"],
    }


def _saved_files(copy: Path, description: dict[str, Any], memo: DigestMemo | None) -> ModelFiles:
    """An encoder's files on the hub, or else in the `copy` that a trained model holds."""
    revision = description["revision"]
    name = description["name"] if revision else str(copy)
    return ModelFiles(name, revision, {}, description["files"], memo)


def include_encoder(
    model: Path, description: dict[str, Any], source: str, folder: str = ENCODER_FOLDER
) -> None:
    """Copy the encoder into a trained model's folder, if `source` is a folder."""
    is_local = "files" in description and not description["revision"]
    if is_local and Path(source).is_dir():
        with publishing(model / folder) as draft:
            draft.mkdir()
            for name in description["files"]:
                copy = draft / require_inside(name, model)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(Path(source, name), copy)


@dataclass
class Resizer:
    """Makes a network's input from images."""

    size: Size
    statistics: list[list[float]]  # the mean and the deviation that levels are scaled by
    views: Sequence[int]  # those that are made of a row's image, which is decoded once for all

    def pixels(self, images: Iterable[Image.Image]) -> "Tensor":
        import torch

        return torch.from_numpy(pixels_of(images, self.size, self.statistics))

    def of_views(self, image: Image.Image, row: Row) -> Pixels:
        shown = (view_of(image, row.image_key, n) if n else image for n in self.views)
        return {"views": self.pixels(shown)}


class Encoder(Teacher):
    """Shows images to a network, as backbones.py has them, and averages its grid to `grid`²."""

    def __init__(
        self,
        name: str,
        network: "nn.Module",
        size: Size,
        grid: int,
        view: int,
        precision: str = "float32",
    ) -> None:
        import torch

        self._name, self.network, self._grid = name, network, grid
        statistics = [
            torch.as_tensor(getattr(network, name, usual), dtype=torch.float64).flatten().tolist()
            for name, usual in (("image_mean", 0), ("image_std", 1))
        ]
        self.resizer = Resizer(size, statistics, [view])
        self._prefetcher, self._is_mixed = Prefetcher(self.resizer.of_views), precision == "mixed"

    def expect(self, rows: Sequence[Row]) -> None:
        self._prefetcher.expect(rows)

    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        """Rows × the resizer's views × patches × features."""
        import torch

        self.expect(rows)
        by_view = torch.stack([self._prefetcher.take(row)["views"] for row in rows], 1)
        return torch.stack([self.patches_of(pixels) for pixels in by_view], 1).cpu().numpy()

    def encode(self, images: Sequence[Image.Image]) -> "Tensor":
        """Images × patches × features."""
        return self.patches_of(self.resizer.pixels(images))

    def patches_of(self, pixels: "Tensor") -> "Tensor":
        import torch

        from logitbank.pipeline.runtime.device import best_device, send

        (height, width), device = self.resizer.size, best_device()
        with (
            blaming(f"The encoder {self._name}, at {width} × {height} pixels,"),
            torch.no_grad(),
            torch.autocast(device.type, torch.bfloat16, enabled=self._is_mixed),
        ):
            states = self.network(send(pixels, device))
        shape = tuple(states.shape) if torch.is_tensor(states) else ()
        # A grid of another shape than the image's has its features last.
        is_grid = (
            len(shape) == 4 and abs(shape[2] / height - shape[3] / width) * min(height, width) < 1
        )
        if not is_grid or shape[0] != len(pixels):
            raise LogitbankError(
                f"The encoder {self._name} gave {shape or type(states).__name__} for {len(pixels)} "
                f"images of {width} × {height} pixels. It must give a tensor of images × features "
                "× rows × columns, whose grid has the image's shape."
            )
        return torch.nn.functional.adaptive_avg_pool2d(states.float(), self._grid).flatten(2).mT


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
        if not files.has_vocabulary:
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
        from logitbank.pipeline.runtime.device import say_loaded

        encoder = TextEncoder(self.files.fetch(), self.lower_case)
        say_loaded(self.name)
        return encoder


class TextEncoder(Teacher):
    def __init__(self, folder: Path, lower_case: bool) -> None:
        import transformers

        from logitbank.pipeline.runtime.pretrained import load_config, load_model, load_tokenizer

        self.lower_case = lower_case
        self._tower = TEXT_TOWERS.get(load_config(folder).model_type)
        # SigLIP's tokenizer class needs sentencepiece, and its tokenizer.json does not.
        by_file = self._tower is SIGLIP and (folder / FAST_TOKENIZER).is_file()
        loader = transformers.PreTrainedTokenizerFast if by_file else transformers.AutoTokenizer
        self.tokenizer = load_tokenizer(loader, folder)
        kind = getattr(transformers, self._tower.text_tower if self._tower else "AutoModel")
        self.network = load_model(kind, folder, unused="pooler.")
        # RoBERTa and its kin never use their first two positions.
        self.most_tokens = self.network.config.max_position_embeddings - (0 if self._tower else 2)
        # SigLIP was trained on texts padded to full length, with no mask, and reads the last token.
        self.is_padded = self._tower is SIGLIP

    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        return self.encode([row.question for row in rows])[:, None].cpu().numpy()

    def encode(self, questions: Sequence[str]) -> "Tensor":
        """Questions × width."""
        import torch

        with torch.inference_mode():
            return self.features_of(*self.tokens_of(questions))

    def tokens_of(self, questions: Sequence[str]) -> tuple["Tensor", "Tensor"]:
        """The tokens' numbers, and which of them are not padding, each as questions × tokens."""
        tokens = self.tokenizer(
            [text.lower() if self.lower_case else text for text in questions],
            padding="max_length" if self.is_padded else "longest",
            padding_side="right",
            truncation=True,
            max_length=self.most_tokens,
            return_attention_mask=True,
            return_tensors="pt",
        ).to(self.network.device)
        return tokens["input_ids"], tokens["attention_mask"]

    def features_of(self, tokens: "Tensor", present: "Tensor") -> "Tensor":
        """A tower's pooled output, or else the mean of the tokens' states."""
        output = self.network(input_ids=tokens, attention_mask=None if self.is_padded else present)
        if self._tower:
            return output.pooler_output
        present = present[..., None]
        return (output.last_hidden_state * present).sum(1) / present.sum(1).clamp(min=1)
