"""Settings of tuning and of grounding."""

from typing import Annotated, Literal

from pydantic import Field

from logitbank.pipeline.settings import Count, Dropout, FitSettings, TransformerSettings
from logitbank.pipeline.vlm.adapters.adapter import AdapterShape

Target = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class AdamWSettings(FitSettings):
    weight_decay: Annotated[float, Field(ge=0)] = 0.1


class TuningSettings(AdamWSettings):
    epochs: Count = 4
    batch_size: Count = Field(default=2, description="frames, each with all that is said about it")
    rank: Count = 16
    alpha: Count = 32
    dropout: Dropout = 0.05
    targets: list[Target] = Field(default=["q_proj", "k_proj", "v_proj"], min_length=1)
    layers: Count | Literal["all"] = Field(default="all", description="how many are adapted")
    placement: Literal["input", "low-rank"] = Field(
        default="input", description="of VP-LoRA's blocks, which the paper has at the input"
    )
    checkpointing: bool | None = Field(
        default=None, description="less memory and more time for the same result; null is on a GPU"
    )

    def shape(self, kind: str) -> AdapterShape:
        layers = None if self.layers == "all" else self.layers
        # Only VP-LoRA has blocks to place, so a change must not tune plain LoRA again.
        placement = self.placement if kind == "vp-lora" else "input"
        targets = sorted(set(self.targets))
        return AdapterShape(kind, self.rank, self.alpha, self.dropout, targets, layers, placement)


class GroundingSettings(TransformerSettings, AdamWSettings):
    epochs: Count = 20
    width: Count = 64
    heads: Count = 4
    coattention_layers: Count = 1
    encoder_layers: Count = 1
    encoder: str | None = Field(
        default=None, description="a pretrained ViT or DeiT, in place of those layers"
    )
    gate: Literal["token", "flat"] = Field(default="token", description="the paper's is flat")
    readout: Literal["pointer", "mean"] = Field(
        default="pointer", description="the paper's is mean"
    )
    dropout: Dropout = 0.1
