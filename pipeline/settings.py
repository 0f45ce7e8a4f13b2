"""The settings of encoders, students, training and teachers, and their defaults.

`init` writes these defaults, and params.yaml and the Python API take them for what is left out.
"""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline import defaults

Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Dropout = Annotated[float, Field(ge=0, lt=1)]
ImageTokens = Annotated[
    int | None,
    Field(ge=defaults.FEWEST_IMAGE_TOKENS, description="the most for an image, with Qwen-VL"),
]
TunedBlocks = Annotated[int, Field(ge=0, description="the encoder's last ones, which are trained")]
StudentKind = Literal["pooling", "pooling-standardised", "light", "visualbert", "visualbert-resmlp"]
STUDENT_KINDS: tuple[str, ...] = get_args(StudentKind)
POOLING_KINDS = ("pooling", "pooling-standardised")
# Tasks with more answers than this are free text, where most answers go with an image or two.
# It is low enough for one small task of free text, as `Trainer` chooses by the first task alone.
FREE_TEXT_ANSWERS = 100


def unknown(kind: str, name: str, known: list[str]) -> str:
    """The message for a name that is not known, with the nearest one that is."""
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."
    hint = hint if known else "There are none."
    return f"unknown {kind} {name!r}. {hint}"


class Settings(BaseModel):
    """A checked, unchanging record. A field's `description` is its comment in params.yaml."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _name_typos(cls, given: Any) -> Any:
        known = list(cls.model_fields)
        if isinstance(given, dict) and (typos := [key for key in given if key not in known]):
            raise ValueError(" ".join(unknown("setting", str(typo), known) for typo in typos))
        return given


Checked = TypeVar("Checked", bound=Settings)


def checked(
    kind: type[Checked], document: Any, *section: str, source: str = "params.yaml"
) -> Checked:
    """The document as settings, or an error that names each mistake under its `section`."""
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        lines = [
            ": ".join(filter(None, [".".join(map(str, [*section, *found["loc"]])), found["msg"]]))
            for found in error.errors()
        ]
        listed = "\n  ".join(lines).replace("Value error, ", "")
        raise LogitbankError(f"Mend {source}:\n  {listed}") from None


class EncoderSettings(Settings):
    encoder: Text = defaults.ENCODER
    grid: Count = Field(default=defaults.GROUNDING_GRID, description="patches along each side")
    size: int | None = Field(
        default=None,
        ge=defaults.SMALLEST_SIZE,
        description="images are resized to this side; null is the encoder's usual size",
    )


class FeatureSettings(EncoderSettings):
    grid: Count = Field(default=defaults.GRID, description="patches along each side")
    text_encoder: Text | None = Field(
        default=None, description="of questions; with none, the student learns their words itself"
    )
    views: int = Field(default=0, ge=0, description="augmented ones of each image, to train on")
    tuned_blocks: TunedBlocks = 0
    precision: defaults.EncoderPrecision = Field(
        default="float32", description="only float32 is exact"
    )

    @model_validator(mode="after")
    def _imported_features_stay_as_they_are(self) -> Self:
        if self.views and self.encoder == defaults.IMPORTED:
            raise ValueError("views are made from images, so imported features must have 0")
        if self.tuned_blocks and self.encoder == defaults.IMPORTED:
            raise ValueError("imported features come with no encoder, so `tuned_blocks` must be 0")
        return self

    def require_read_by(self, student_kind: str) -> None:
        if self.text_encoder and student_kind in ("visualbert", "visualbert-resmlp"):
            raise LogitbankError(
                f"features.text_encoder: the student {student_kind} learns its own words. "
                "Set it to null, or choose `light` or a student of your own."
            )


class TransformerSettings(Settings):
    width: Count
    heads: Count

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads, {self.heads}")
        return self


class TopShape(TransformerSettings):
    """The sizes of an encoder's tuned blocks, as a features file and a checkpoint record them."""

    blocks: Count
    hidden: Count
    activation: Literal["gelu", "gelu_pytorch_tanh", "quick_gelu"]
    epsilon: Positive


class StudentSettings(TransformerSettings):
    width: Count = 128
    heads: Count = 4
    layers: Count = 1
    dropout: Dropout = 0.3
    kind: StudentKind = "pooling"

    @model_validator(mode="before")
    @classmethod
    def _sized_for_kind(cls, given: Any) -> Any:
        """The defaults above are the pooling student's. The other kinds have these."""
        kind = given.get("kind") if isinstance(given, dict) else None
        if kind == "pooling-standardised":
            return {"width": 256, "dropout": 0.2, **given}
        if kind in ("light", "visualbert", "visualbert-resmlp"):
            return {"width": 96, "layers": 2, "dropout": 0.1, **given}
        return given


POOLING = StudentSettings()
FREE_TEXT = StudentSettings(kind="pooling-standardised")


def student_kind_for(answers: int) -> str:
    """The kind that `init` and `Trainer` choose for tasks with this many training answers."""
    return FREE_TEXT.kind if answers > FREE_TEXT_ANSWERS else POOLING.kind


class FitSettings(Settings):
    """What the training loop needs, whatever it trains. Each subclass has its usual epochs."""

    rate: Positive = 1e-3
    epochs: Count
    batch_size: Count = 32


class TrainSettings(FitSettings):
    rate: Positive = 2e-3
    epochs: Count = 24
    schedule: Literal["cosine", "constant"] = "cosine"
    weight_decay: float = Field(default=0.0, ge=0, description="as in AdamW")
    box_weight: float = Field(default=1.0, ge=0, description="of boxes, which guide attention")
    top_factor: Positive = Field(default=0.015, description="of `rate`, for `tuned_blocks`")
    curves: bool = Field(default=True, description="true scores validation rows after each epoch")
    keep: Literal["last", "best"] = Field(default="last", description="epoch, by validation rows")

    @staticmethod
    def defaults_for(student_kind: str) -> dict[str, Any]:
        """The defaults that differ from those above with this kind of student."""
        return {"weight_decay": 0.3} if student_kind == FREE_TEXT.kind else {}

    @property
    def validates(self) -> bool:
        return self.curves or self.keep == "best"

    @property
    def recipe(self) -> dict[str, Any]:
        """What goes into a run's key. Later settings count only where set, so old keys hold."""
        added = {"weight_decay", "keep", "top_factor"}
        later = self.model_dump(include=added, exclude_defaults=True)
        return self.model_dump(include={*FitSettings.model_fields, "schedule"}) | later


class FittedSettings(Settings):
    """The settings of the fitted heads that make a teacher of a frozen model's states."""

    grid: Count = Field(default=8, description="patches along each side")
    size: int | None = Field(
        default=None, ge=defaults.SMALLEST_SIZE, description="of an encoder's images"
    )
    states: Literal["language", "tower"] = Field(default="language", description="of a VLM")
    heads: Count = Field(default=2, description="trained on all the training rows, and averaged")
    folds: int = Field(default=3, ge=2, description="a further head without each, to measure it by")
    epochs: Count | None = Field(default=None, description="null is 24, or more for a small task")
    tuned_blocks: TunedBlocks = 0
    box_weight: float = Field(default=1.0, ge=0, description="as in `train`, with `by_frame`")
    by_frame: bool = Field(default=False, description="true trains heads as students are trained")

    @property
    def goes_by_frame(self) -> bool:
        """Whether its heads take batches by frame, and are guided by boxes."""
        return self.by_frame or bool(self.tuned_blocks)

    @property
    def recipe(self) -> dict[str, Any]:
        """What goes into a teacher's key. Later settings count only if used, so old keys hold."""
        unused = {"by_frame"} if self.tuned_blocks else {"tuned_blocks"}
        unused |= set() if self.goes_by_frame else {"by_frame", "box_weight"}
        return self.model_dump(exclude=unused)


class ShortlistSettings(Settings):
    """Which of each row's answers a VLM scores."""

    top: Count | None = Field(default=None, description="scores only each row's K best answers")
    candidates: defaults.CandidateChoice = Field(
        default="all", description="question scores only the answers that go with a row's question"
    )

    @property
    def shortlist(self) -> dict[str, Any]:
        """The settings that shorten the list, as a store records them."""
        return self.model_dump(include={"top", "candidates"}, exclude_defaults=True)


class TeacherChoice(ShortlistSettings):
    """A frozen teacher, as params.yaml or a call names it. Its model's name alone will do."""

    model: Text = Field(description="a hub name, a folder, a store, or a file in teachers/")
    prompt: Annotated[str, Field(pattern=r"\{(question|answer)\}")] | None = Field(
        default=None, description="null is the one that suits the model"
    )
    precision: defaults.Precision = Field(default="float32", description="only float32 is exact")
    image_tokens: ImageTokens = None
    fitted: FittedSettings | None = Field(
        default=None, description="true fits heads on its states, as an image encoder always needs"
    )

    @model_validator(mode="before")
    @classmethod
    def _from_name_alone(cls, given: Any) -> Any:
        return {"model": given} if cls is TeacherChoice and isinstance(given, str) else given

    @field_validator("fitted", mode="before")
    @classmethod
    def _from_yes_or_no(cls, given: Any) -> Any:
        return ({} if given else None) if isinstance(given, bool) else given


class TransferSettings(Settings):
    teachers: list[TeacherChoice] = Field(
        default=[
            TeacherChoice(model=model, fitted=FittedSettings(grid=grid))
            for model, grid in ((defaults.DINOV2, 8), (defaults.SIGLIP, 7))
        ],
        min_length=1,
        description="they share the weight by their accuracies",
    )
    questions_per_frame: int = Field(
        default=16, ge=0, description="drawn for each, unless it is unlabelled and has questions"
    )
    training_rows: bool = Field(default=False, description="true has the teachers teach these too")
    tested: bool = Field(default=True, description="true scores test rows too, for the report")


class DistillSettings(Settings):
    temperature: Positive = 2.0
    scale_by_temperature: bool = Field(
        default=True, description="false gives the paper's equation 1, without the factor δ²"
    )
    all_answers: bool = Field(
        default=False, description="true counts an answer that a teacher does not know as wrong"
    )
    transform: Literal["inverse", "negative", "normalised", "centred", "centred-by-question"] = (
        Field(default="inverse", description="from the VLM's loss V to logits")
    )
    candidates: defaults.CandidateChoice = Field(
        default="all", description="question keeps only the answers that go with a row's question"
    )
    calibrate: bool = Field(
        default=False, description="true fits each frozen teacher's temperature to the true answers"
    )
    per_class: bool = Field(
        default=False, description="true gives each true answer its own β and χ"
    )
    alpha: Share = Field(default=0.8, description="the weight of the true answers")
    domain_share: Share = Field(
        default=0.9, description="θ_DS, as a share of 1 - alpha; θ_DI is the rest"
    )
    log_base: float = Field(default=2000.0, gt=1, description="N, in log_N of the imbalance ratio")


class MethodOptions(Settings):
    # Multiplies `train.rate` from step 2 on, but not a task's own rate. Slower forgets less.
    rate_factor: Positive = 1.0
    # Those settings of the section `distill` that this method has other values for.
    distill: Mapping[str, Any] = {}

    @field_validator("distill")
    @classmethod
    def _known_settings(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return DistillSettings.model_validate(dict(given)).model_dump(exclude_unset=True)

    def distill_over(self, shared: DistillSettings) -> DistillSettings:
        """The project's `distill`, with this method's values in place of its own."""
        return shared.model_copy(update=self.distill)


def layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Several sets of a method's options as one. A later one wins, also within `distill`."""
    merged: dict[str, Any] = {}
    for layer in layers:
        before, given = merged.get("distill"), layer.get("distill")
        merged |= layer
        if isinstance(before, Mapping) and isinstance(given, Mapping):
            merged["distill"] = {**before, **given}
    return merged
