"""params.yaml of an `lvlm` project."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from logitbank.pipeline import defaults
from logitbank.pipeline.lvlm.settings import AdapterKind, GroundingSettings, TuningSettings
from logitbank.pipeline.settings import Count, Settings
from logitbank.stages.project.params import FeatureParams, Prompt, Text, require_distinct

ConversationKind = Literal["conversation", "detailed description", "complex reasoning"]


class LvlmTask(Settings):
    name: Text
    path: Text
    conversations: Text | None = None


class VlmParams(Settings):
    model: Text = defaults.SMOLVLM
    prompt: Prompt = defaults.PROMPT
    precision: Literal["float32", "bfloat16"] = "float32"


class ClientParams(Settings):
    model: Text | None = None
    endpoint: Text | None = None

    @model_validator(mode="after")
    def _endpoint_has_model(self) -> Self:
        if self.endpoint and not self.model:
            raise ValueError("an endpoint needs the `model` to ask there")
        return self


class WriterParams(ClientParams):
    send_images: bool = False
    kinds: Annotated[list[ConversationKind], Field(min_length=1)] = Field(
        ["conversation", "detailed description", "complex reasoning"]
    )


class GroundingFeatures(FeatureParams):
    encoder: Text = defaults.GROUNDING_ENCODER
    grid: Count = defaults.GROUNDING_GRID


class LvlmParams(Settings):
    """Sections that a stage lists in dvc.yaml have no default, as DVC needs to find them."""

    kind: Literal["lvlm"]
    tasks: Annotated[list[LvlmTask], Field(min_length=1)]
    adapters: Annotated[list[AdapterKind], Field(min_length=1)]
    rivals: list[Text]
    seed: Annotated[int, Field(ge=0)]
    vlm: VlmParams
    writer: WriterParams
    tuning: TuningSettings
    features: GroundingFeatures
    grounding: GroundingSettings
    judge: ClientParams
    demo: bool = False

    @model_validator(mode="after")
    def _check_lists(self) -> Self:
        require_distinct(
            tasks=[task.name for task in self.tasks],
            adapters=self.adapters,
            rivals=[*self.adapters, *self.rivals],
            kinds=self.writer.kinds,
        )
        return self
