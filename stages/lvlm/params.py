"""params.yaml of an `lvlm` project."""

from collections.abc import Sequence
from typing import Literal, Self, get_args

from pydantic import Field, model_validator

from logitbank.pipeline import defaults
from logitbank.pipeline.lvlm.settings import GroundingSettings, TuningSettings
from logitbank.pipeline.settings import EncoderSettings, ImageTokens, Settings, Text
from logitbank.stages.project.params import ProjectParams, Prompt, Seed, TaskEntry, require_distinct


class LvlmTask(TaskEntry):
    conversations: Text | None = None


class VlmParams(Settings):
    model: Text = Field(default=defaults.SMOLVLM, description="a hub name or a folder")
    prompt: Prompt = defaults.PROMPT
    precision: defaults.TuningPrecision = "float32"
    image_tokens: ImageTokens = None


class ClientParams(Settings):
    model: Text | None = None
    endpoint: Text | None = Field(
        default=None, description="an OpenAI-compatible URL; with none, the model runs here"
    )

    @model_validator(mode="after")
    def _endpoint_has_model(self) -> Self:
        if self.endpoint and not self.model:
            raise ValueError("an endpoint needs the `model` to ask there")
        return self


class WriterParams(ClientParams):
    send_images: bool = Field(
        default=False, description="to the endpoint; a local model always sees them if it can"
    )
    kinds: list[defaults.ConversationKind] = Field(
        default=list(get_args(defaults.ConversationKind)), min_length=1
    )


class LvlmParams(ProjectParams):
    kind: Literal["lvlm"]
    tasks: Sequence[LvlmTask] = Field(
        min_length=1, description="the first is trained on; each may name its `conversations`"
    )
    features: EncoderSettings = Field(description="for the grounding model")
    adapters: list[defaults.AdapterKind] = Field(min_length=1)
    rivals: list[Text] = Field(description="other VLMs to score: hub names or folders")
    seed: Seed
    vlm: VlmParams
    writer: WriterParams = Field(description="of conversations; with no model, none are written")
    tuning: TuningSettings
    grounding: GroundingSettings
    judge: ClientParams = Field(description="with no model there is no judge score")

    @model_validator(mode="after")
    def _check_lists(self) -> Self:
        require_distinct(
            tasks=[task.name for task in self.tasks],
            adapters=self.adapters,
            rivals=[*self.adapters, *self.rivals],
            kinds=self.writer.kinds,
        )
        return self
