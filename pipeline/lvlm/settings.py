"""Settings of tuning and of grounding."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from logitbank.pipeline.settings import Count, Positive, Settings
from logitbank.pipeline.vlm.adapter import AdapterShape

AdapterKind = Literal["none", "lora", "vp-lora"]
Target = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
Dropout = Annotated[float, Field(ge=0, lt=1)]


class FitSettings(Settings):
    rate: Positive
    epochs: Count
    batch_size: Count
    weight_decay: Annotated[float, Field(ge=0)] = 0.1


class TuningSettings(FitSettings):
    rate: Positive = 1e-3
    epochs: Count = 4
    batch_size: Count = 2  # frames, each with all that is said about it
    rank: Count = 16
    alpha: Count = 32
    dropout: Dropout = 0.05
    targets: Annotated[list[Target], Field(min_length=1)] = Field(["q_proj", "k_proj", "v_proj"])
    layers: Count | Literal["all"] = "all"
    placement: Literal["input", "low-rank"] = "input"

    def shape(self, kind: str) -> AdapterShape:
        layers = None if self.layers == "all" else self.layers
        # Only VP-LoRA has blocks to place, so a change must not tune plain LoRA again.
        placement = self.placement if kind == "vp-lora" else "input"
        targets = sorted(set(self.targets))
        return AdapterShape(kind, self.rank, self.alpha, self.dropout, targets, layers, placement)


class GroundingSettings(FitSettings):
    rate: Positive = 1e-3
    epochs: Count = 20
    batch_size: Count = 32
    width: Count = 64
    heads: Count = 4
    coattention_layers: Count = 1
    encoder_layers: Count = 1
    encoder: str | None = None  # a pretrained ViT or DeiT, in place of `encoder_layers` new ones
    gate: Literal["token", "flat"] = "token"
    readout: Literal["pointer", "mean"] = "pointer"
    dropout: Dropout = 0.1

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads, {self.heads}")
        return self
