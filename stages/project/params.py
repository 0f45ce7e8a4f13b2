"""params.yaml."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, ValidationError, field_validator, model_validator
from ruamel.yaml import YAML, YAMLError

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import publishing
from logitbank.pipeline import defaults
from logitbank.pipeline.data.rows import answer_name
from logitbank.pipeline.data.text import read_text
from logitbank.pipeline.settings import (
    Count,
    DistillSettings,
    Positive,
    Settings,
    StudentSettings,
    TrainSettings,
)
from logitbank.stages.project.layout import PARAMS

Text = Annotated[str, Field(min_length=1)]
Prompt = Annotated[str, Field(pattern=r"\{question\}")]
Checked = TypeVar("Checked", bound=Settings)


class TaskParams(Settings):
    name: Text
    path: Text
    rate: Positive | None = None
    epochs: Count | None = None
    teacher: Text | None = None
    retired: Literal["training", "all"] | None = None


class TeacherParams(Settings):
    model: Text
    prompt: Prompt = defaults.PROMPT
    precision: Literal["float32", "bfloat16", "int8"] = "float32"
    spellings: dict[str, Text] = Field(default_factory=dict)

    @field_validator("spellings")
    @classmethod
    def _by_answer_name(cls, spellings: dict[str, str]) -> dict[str, str]:
        return {answer_name(answer): text for answer, text in spellings.items()}


class FeatureParams(Settings):
    encoder: Text = defaults.ENCODER
    grid: Count = defaults.GRID


class ComputeParams(Settings):
    workers: Count = 1
    scheduler: str | None = None


class Params(Settings):
    """Sections that a stage lists in dvc.yaml have no default, as DVC needs to find them."""

    tasks: Annotated[list[TaskParams], Field(min_length=1)]
    methods: Annotated[list[str], Field(min_length=1)]
    seeds: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]
    teacher: TeacherParams
    features: FeatureParams
    student: StudentSettings
    train: TrainSettings
    distill: DistillSettings
    options: dict[str, dict[str, Any]]
    compute: ComputeParams = ComputeParams()
    demo: bool = False

    @model_validator(mode="after")
    def _check_lists(self) -> Self:
        names = [task.name for task in self.tasks]
        require_distinct(methods=self.methods, seeds=self.seeds, tasks=names)
        return self

    @property
    def steps(self) -> range:
        return range(1, len(self.tasks) + 1)

    @property
    def frozen_steps(self) -> range:
        """A retired task's step can never be trained again, and so neither can those before it."""
        return range(1, 1 + max((n for n in self.steps if self.tasks[n - 1].retired), default=0))


def require_distinct(**lists: Iterable[object]) -> None:
    for section, listed in lists.items():
        if repeated := [item for item, count in Counter(map(str, listed)).items() if count > 1]:
            raise ValueError(f"{section}: {repeated[0]} is listed twice. Keep one.")


def is_study(root: Path = Path()) -> bool:
    """Whether this is the folder of an `lvlm` project."""
    document = load_yaml(root / PARAMS) if (root / PARAMS).is_file() else None
    return isinstance(document, dict) and "kind" in document


def from_options(kind: type[Checked], assignments: list[str] | None, **given: object) -> Checked:
    """Settings from `--set NAME=VALUE`, and from those other options that were given."""
    document = {name: value for name, value in given.items() if value is not None}
    for name, _, value in (assignment.partition("=") for assignment in assignments or []):
        try:
            document[name.strip()] = _yaml().load(value)
        except YAMLError:
            raise LogitbankError(f"--set {name}: {value!r} is not a YAML value.") from None
    return checked(kind, document, source="--set")


def load_yaml(path: Path) -> Any:
    """With its comments, so that it can be edited and saved."""
    try:
        return _yaml().load(read_text(path))
    except YAMLError as error:
        raise LogitbankError(f"{path} is not valid YAML: {error}") from None


def save_yaml(path: Path, document: Any) -> None:
    with publishing(path.resolve()) as draft:
        _yaml().dump(document, draft)


def checked(
    kind: type[Checked], document: Any, *section: str, source: str = "params.yaml"
) -> Checked:
    """`section` says where in params.yaml the document stands."""
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        lines = [
            ": ".join(filter(None, [".".join(map(str, [*section, *found["loc"]])), found["msg"]]))
            for found in error.errors()
        ]
        listed = "\n  ".join(lines).replace("Value error, ", "")
        raise LogitbankError(f"Mend {source}:\n  {listed}") from None


def _yaml() -> YAML:
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    return yaml
