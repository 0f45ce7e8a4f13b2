"""params.yaml of a continual-learning project."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from logitbank.pipeline.data.rows import answer_name
from logitbank.pipeline.settings import (
    STUDENT_KINDS,
    Count,
    DistillSettings,
    FeatureSettings,
    Positive,
    StudentSettings,
    TeacherChoice,
    Text,
    TrainSettings,
    TransferSettings,
)
from logitbank.stages.project.params import ProjectParams, Seed, TaskEntry, require_distinct


class TaskParams(TaskEntry):
    rate: Positive | None = None
    epochs: Count | None = None
    teacher: Text | None = None
    other_teachers: list[TeacherChoice] | None = None
    transfer_teachers: Annotated[list[TeacherChoice], Field(min_length=1)] | None = None
    retired: Literal["training", "all"] | None = None


class TeacherParams(TeacherChoice):
    spellings: dict[str, Text] = Field(default={}, description="answer: the text to score for it")
    others: list[TeacherChoice] = Field(default=[], description="more teachers, which share χ")
    tested: bool = Field(default=False, description="true scores test rows too, for the report")

    @field_validator("spellings")
    @classmethod
    def _by_answer_name(cls, spellings: dict[str, str]) -> dict[str, str]:
        return {answer_name(answer): text for answer, text in spellings.items()}


class OwnStudentParams(BaseModel):
    """The section `student` as it is written. Only the student's file can check the rest of it."""

    model_config = ConfigDict(frozen=True, extra="allow")
    kind: Text


class ContinualParams(ProjectParams):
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

    @field_validator("student", mode="before")
    @classmethod
    def _by_kind(cls, given: Any) -> Any:
        """Left to pydantic, a mistake in the settings of our students would pass as the user's."""
        if isinstance(given, OwnStudentParams):
            return given
        is_own = isinstance(given, dict) and given.get("kind", "light") not in STUDENT_KINDS
        return (OwnStudentParams if is_own else StudentSettings).model_validate(given)

    @model_validator(mode="after")
    def _student_reads_text_features(self) -> Self:
        self.features.require_read_by(self.student.kind)
        return self

    @model_validator(mode="after")
    def _check_lists(self) -> Self:
        names = [task.name for task in self.tasks]
        require_distinct(methods=self.methods, seeds=self.seeds, tasks=names)
        return self

    @property
    def frozen_steps(self) -> int:
        """A retired task's step can never be trained again, and so neither can those before it."""
        return max((n for n, task in enumerate(self.tasks, 1) if task.retired), default=0)

    def teachers_of(self, task: TaskParams) -> list[TeacherChoice]:
        """The task's own take the place of the project's."""
        main = self.teacher.model_copy(update={"model": task.teacher or self.teacher.model})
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
        own = task.model_dump(include={"rate", "epochs"}, exclude_none=True)
        return self.train.model_copy(update=own)
