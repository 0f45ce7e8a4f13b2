"""A trained grounding model on disk."""

from pathlib import Path
from typing import get_args

from logitbank.cache.artifact import ENCODER_FOLDER
from logitbank.cache.files import publishing
from logitbank.pipeline.defaults import BaselineDesign, ReplyDesign
from logitbank.pipeline.lvlm.settings import GroundingSettings
from logitbank.pipeline.teachers.encoders import EncoderSpec, include_encoder
from logitbank.pipeline.vlm.adapters.adapter import Adapter, LvlmModel

WEIGHTS, ADAPTER_FOLDER = "grounding.safetensors", "adapter"
WITH_REPLIES, BASELINES = get_args(ReplyDesign), get_args(BaselineDesign)


class GroundingCheckpoint(LvlmModel):
    kind, weights, command, noun = "grounding", WEIGHTS, "train-grounding", "a grounding model"
    members = frozenset({"grounding.json", WEIGHTS, ADAPTER_FOLDER, ENCODER_FOLDER})

    def __init__(self, folder: Path | str) -> None:
        super().__init__(folder)
        self.settings = GroundingSettings(**self.about["settings"])
        self.design: str = self.about["design"]

    @property
    def adapter_folder(self) -> Path | None:
        return self.folder / ADAPTER_FOLDER if self.design in WITH_REPLIES else None

    def publish(self, folder: Path, encoder: EncoderSpec, adapter: Adapter | None) -> None:
        """Copy it to `folder` with its encoder and adapter, so that `ask` needs that alone."""
        self.require_room(folder)
        with publishing(folder) as draft:
            self.copy_into(draft)
            include_encoder(draft, self.about["encoder"], encoder.files.name)
            if adapter:
                adapter.publish(draft / ADAPTER_FOLDER, adapter.base_name)
