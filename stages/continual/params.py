"""params.yaml of a continual-learning project."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from logitbank.pipeline import defaults
from logitbank.pipeline.data.rows import answer_name
from logitbank.pipeline.settings import (
    STUDENT_KINDS,
    Count,
    DistillSettings,
    FeatureSettings,
    FittedSettings,
    Positive,
    StudentSettings,
    TeacherChoice,
    Text,
    TrainSettings,
    TransferSettings,
)
from logitbank.stages.continual.migration import FORMAT_VERSION, VERSION_COMMENT, migrated
from logitbank.stages.project.params import ProjectParams, Seed, TaskEntry, require_distinct


class TaskParams(TaskEntry):
    rate: Positive | None = None
    epochs: Count | None = None
    teacher: Text | None = None
    other_teachers: list[TeacherChoice] | None = None
    transfer_teachers: Annotated[list[TeacherChoice], Field(min_length=1)] | None = None
    retired: Literal["training", "all"] | None = None


class TeacherParams(TeacherChoice):
    model: Text = Field(
        default=defaults.DINOV2, description=TeacherChoice.model_fields["model"].description
    )
    spellings: dict[str, Text] = Field(default={}, description="answer: the text to score for it")
    others: list[TeacherChoice] = Field(default=[], description="more teachers, which share χ")
    tested: bool = Field(default=True, description="true scores test rows too, for the report")

    @field_validator("spellings")
    @classmethod
    def _by_answer_name(cls, spellings: dict[str, str]) -> dict[str, str]:
        return {answer_name(answer): text for answer, text in spellings.items()}


class OwnStudentParams(BaseModel):
    """The section `student` as it is written. Only the student's file can check the rest of it."""

    model_config = ConfigDict(frozen=True, extra="allow")
    kind: Text


class ContinualParams(ProjectParams):
    format_version: int = Field(default=FORMAT_VERSION, description=VERSION_COMMENT, exclude=True)
    tasks: Sequence[TaskParams] = Field(
        min_length=1, description="in order; after you change the list, run `logitbank write-dvc`"
    )
    features: FeatureSettings
    methods: list[str] = Field(min_length=1)
    seeds: list[Seed] = Field(min_length=1)
    teacher: TeacherParams = Field(description="a change here scores the rows again")
    transfer: TransferSettings | None = Field(
        default=None, description="for lmt-transfer and lmt-self, which do not use `teacher`"
    )
    student: StudentSettings | OwnStudentParams
    train: TrainSettings = Field(description="a task may have a `rate` and `epochs` of its own")
    distill: DistillSettings = Field(description="a change here trains again, from the same scores")
    options: dict[str, dict[str, Any]] = Field(description="a method not listed has its defaults")
    display_names: dict[str, Text] = Field(default={}, description="method: its name in the tables")

    @model_validator(mode="before")
    @classmethod
    def _from_any_version(cls, given: Any) -> Any:
        return migrated(given) if isinstance(given, Mapping) else given

    @field_validator("student", mode="before")
    @classmethod
    def _by_kind(cls, given: Any) -> Any:
        """Choose the class by `kind`, or a mistake in our student's would pass as the user's."""
        if isinstance(given, OwnStudentParams):
            return given
        is_own = isinstance(given, dict) and given.get("kind") not in (None, *STUDENT_KINDS)
        return (OwnStudentParams if is_own else StudentSettings).model_validate(given)

    @field_validator("train", mode="before")
    @classmethod
    def _suited_to_student(cls, given: Any, info: ValidationInfo) -> Any:
        if isinstance(given, dict) and (student := info.data.get("student")):
            return {**TrainSettings.defaults_for(student.kind), **given}
        return given

    @model_validator(mode="after")
    def _student_reads_text_features(self) -> Self:
        self.features.require_read_by(self.student.kind)
        return self

    @model_validator(mode="after")
    def _check_lists(self) -> Self:
        names = [task.name for task in self.tasks]
        require_distinct(methods=self.methods, seeds=self.seeds, tasks=names)
        require_distinct(display_names=self.display_names.values())
        return self

    @property
    def frozen_steps(self) -> int:
        """How many steps can never be trained again: those up to the last retired task."""
        return max((n for n, task in enumerate(self.tasks, 1) if task.retired), default=0)

    def teachers_of(self, task: TaskParams) -> list[TeacherChoice]:
        """A task's frozen teachers: those that it names, or else the project's."""
        main = self.teacher.model_copy(update={"model": task.teacher or self.teacher.model})
        features = self.features
        # The default teacher takes the student's features, so that no image is encoded twice,
        # and its way of training, which takes half as long.
        is_shared = main.model == features.encoder == defaults.DINOV2 and not features.tuned_blocks
        if is_shared and not (main.fitted or task.teacher):
            fitted = FittedSettings(
                grid=features.grid,
                size=features.size,
                by_frame=True,
                box_weight=self.train.box_weight,
            )
            precision = features.precision if main.precision == "float32" else main.precision
            main = main.model_copy(update={"fitted": fitted, "precision": precision})
        return [
            main,
            *(self.teacher.others if task.other_teachers is None else task.other_teachers),
        ]

    @property
    def transfer_settings(self) -> TransferSettings:
        return self.transfer or TransferSettings()

    def transfer_teachers_of(self, task: TaskParams) -> list[TeacherChoice]:
        return task.transfer_teachers or self.transfer_settings.teachers

    def training_of(self, task: TaskParams) -> TrainSettings:
        overrides = task.model_dump(include={"rate", "epochs"}, exclude_none=True)
        return self.train.model_copy(update=overrides)
