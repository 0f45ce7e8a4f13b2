"""Stage two: what a grounding model is trained on. A finished one is kept in the bank."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import bytes_digest, digest
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.lvlm.grounding.checkpoint import GroundingCheckpoint
from logitbank.pipeline.lvlm.grounding.examples import Examples
from logitbank.pipeline.lvlm.optimiser import Fit
from logitbank.pipeline.lvlm.settings import GroundingSettings
from logitbank.pipeline.runtime.model_files import ModelFiles
from logitbank.pipeline.teachers.encoders import EncoderSpec
from logitbank.pipeline.training.once import TrainedOnce
from logitbank.pipeline.versions import training_code


def require_boxes(training: Sequence[Row]) -> None:
    if not any(row.box for row in training):
        raise LogitbankError(
            f"No training row of {training[0].folder} has a box. "
            "Add the columns x1, y1, x2 and y2, in pixels."
        )


@dataclass(frozen=True)
class Grounding(TrainedOnce[GroundingCheckpoint]):
    design: str
    settings: GroundingSettings
    seed: int
    examples: Examples
    encoder: EncoderSpec
    vit: ModelFiles | None
    result = GroundingCheckpoint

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
        start = self.vit.digests if self.vit else None
        code = training_code("grounding", "grounding")
        return digest([code, self.about, rows, boxes, taught.replies, start])

    def train(self, out: Path, bank: Bank) -> dict[str, Any]:
        from logitbank.pipeline.lvlm.grounding.trainer import train_grounder

        unfinished, about = bank.unfinished(self.key), self.about
        fit = Fit(self.design, self.settings, self.seed, unfinished, about["held_images"])
        return about | train_grounder(self.settings, about, self.examples, self.vit, fit, out)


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
