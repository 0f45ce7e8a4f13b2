"""Stage two: what a grounding model is trained on, and the trained one on disk."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import publishing, require_replaceable
from logitbank.cache.keys import bytes_digest, digest
from logitbank.cache.shard import Values
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.lvlm.boxes import Boxes, boxes_of
from logitbank.pipeline.lvlm.settings import GroundingSettings
from logitbank.pipeline.runtime.model_files import ModelFiles
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.asking import ENCODER_FOLDER, include_encoder
from logitbank.pipeline.scoring.publishing import fill_features
from logitbank.pipeline.teachers.encoder import EncoderSpec
from logitbank.pipeline.versions import training_code
from logitbank.pipeline.vlm.adapter import Adapter, Trained

WEIGHTS, ADAPTER_FOLDER = "grounding.safetensors", "adapter"
WITH_REPLIES, BASELINES = ("unaligned", "aligned"), ("cat-vil", "gvle")


@dataclass(frozen=True)
class Examples:
    """Rows, with all that the grounding model reads of them."""

    rows: Sequence[Row]
    boxes: Boxes
    patches: Values  # of each image
    image_of_row: Sequence[int]
    replies: Sequence[str]

    @classmethod
    def of(cls, rows: Sequence[Row], encoder: EncoderSpec, bank: Bank) -> Self:
        boxes, (cells, _) = boxes_of(rows), fill_features(encoder, rows, bank, Workers())
        place = {key: n for n, key in enumerate(cells.keys)}
        image_of_row = [place[row.image_key] for row in rows]
        return cls(rows, boxes, cells.read()[:, 0], image_of_row, len(rows) * [""])

    def with_replies(self, replies: Sequence[str]) -> Self:
        return replace(self, replies=replies)


class GroundingCheckpoint(Trained):
    kind, command = "grounding", "train-grounding"

    def __init__(self, folder: Path | str) -> None:
        super().__init__(folder)
        self.settings = GroundingSettings(**self.about["settings"])
        self.design: str = self.about["design"]
        self.answers: list[str] = self.about["answers"]

    @property
    def adapter_folder(self) -> Path | None:
        return self.folder / ADAPTER_FOLDER if self.design in WITH_REPLIES else None

    def publish(self, folder: Path, encoder: EncoderSpec, adapter: Adapter | None) -> None:
        """With its adapter, so that `ask` needs this folder alone."""
        require_grounding_or_nothing(folder)
        with publishing(folder) as draft:
            self.copy_into(draft)
            include_encoder(draft, self.about["encoder"], encoder.files.name)
            if adapter:
                adapter.publish(draft / ADAPTER_FOLDER, adapter.base_name)


def require_grounding_or_nothing(folder: Path) -> None:
    ours = {GroundingCheckpoint.about_file(folder).name, WEIGHTS, ADAPTER_FOLDER, ENCODER_FOLDER}
    require_replaceable(
        folder, ours if GroundingCheckpoint.is_at(folder) else set(), "a grounding model"
    )


def require_boxes(training: Sequence[Row]) -> None:
    if not any(row.box for row in training):
        raise LogitbankError(
            f"No training row of {training[0].folder} has a box. "
            "Add the columns x1, y1, x2 and y2, in pixels."
        )


def training_order(rows: Sequence[Row]) -> list[Row]:
    """An order that depends on content alone. Rows may differ only in their box."""
    return sorted(rows, key=lambda row: (row.image_key, row.key, row.answer, row.box or ()))


@dataclass(frozen=True)
class Grounding:
    design: str
    settings: GroundingSettings
    seed: int
    examples: Examples
    encoder: EncoderSpec
    vit: ModelFiles | None

    @cached_property
    def about(self) -> dict[str, Any]:
        rows = self.examples.rows
        return {
            "design": self.design,
            "settings": self.settings.model_dump(exclude={"encoder"}),
            "seed": self.seed,
            "answers": sorted({row.answer for row in rows}),
            "encoder": self.encoder.description,
            "shape": list(self.examples.patches.shape[1:]),
            "held_images": sorted({row.image_key for row in rows}),
        }

    @cached_property
    def key(self) -> str:
        taught = self.examples
        boxes = bytes_digest(np.nan_to_num(taught.boxes, nan=-1).tobytes())
        rows = [[row.key, row.answer] for row in taught.rows]
        start = self.vit and self.vit.digests
        code = training_code("grounding", "grounding")
        return digest([code, self.about, rows, boxes, taught.replies, start])

    def finished(self, bank: Bank) -> GroundingCheckpoint:
        """The model in the bank, trained now if it is not there."""

        def make(draft: Path) -> dict[str, Any]:
            from logitbank.pipeline.lvlm.grounding.trainer import train

            return self.about | train(self, draft, bank)

        return GroundingCheckpoint.made_once(bank, self.key, make)


def find_vit(name: str | None, settings: GroundingSettings, bank: Bank) -> ModelFiles | None:
    if not name:
        return None
    files = ModelFiles.find(name, bank)
    kind, width = files.config.get("model_type"), files.config.get("hidden_size")
    if kind not in ("vit", "deit") or width != settings.width:
        raise LogitbankError(
            f"`grounding.encoder` must be a ViT or DeiT of `grounding.width`, {settings.width}. "
            f"{name} is a {kind} model of width {width}."
        )
    return files
