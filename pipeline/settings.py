"""Settings of the student and its training, checked when they are made."""

import difflib
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]


def unknown(kind: str, name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."
    return f"unknown {kind} {name!r}. {hint}"


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _name_typos(cls, given: Any) -> Any:
        known = list(cls.model_fields)
        if isinstance(given, dict) and (typos := [key for key in given if key not in known]):
            raise ValueError(" ".join(unknown("setting", str(typo), known) for typo in typos))
        return given


class StudentSettings(Settings):
    kind: Literal["light", "visualbert", "visualbert-resmlp"] = "light"
    width: Count = 96
    layers: Count = 2
    heads: Count = 4
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads, {self.heads}")
        return self


class TrainSettings(Settings):
    rate: Positive = 1e-3
    epochs: Count = 10
    batch_size: Count = 32
    schedule: Literal["cosine", "constant"] = "cosine"


class MethodOptions(Settings):
    # Multiplies `train.rate` from step 2 on, but not a task's own rate. Slower forgets less.
    rate_factor: Positive = 1.0


class DistillSettings(Settings):
    temperature: Positive = 2.0
    scale_by_temperature: bool = True
    transform: Literal["inverse", "negative", "normalised", "centred"] = "inverse"
    per_class: bool = False
    alpha: Share = 0.8
    domain_share: Share = 0.9
    log_base: Annotated[float, Field(gt=1)] = 2000.0
