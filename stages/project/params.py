"""Reading and writing params.yaml."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import Field
from pydantic.fields import FieldInfo
from ruamel.yaml import YAML, CommentedMap, CommentedSeq, YAMLError
from ruamel.yaml.representer import RoundTripRepresenter, SafeRepresenter
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import publishing
from logitbank.pipeline.data.text import read_text
from logitbank.pipeline.settings import (
    Checked,
    Count,
    EncoderSettings,
    Settings,
    Text,
    checked,
)

Prompt = Annotated[str, Field(pattern=r"\{question\}")]
Seed = Annotated[int, Field(ge=0)]
# Older YAML, which `dvc exp run -S` reads, takes these for true and false, and 1:30 for a number.
BOOLEANS = ("y", "n", "yes", "no", "on", "off")
# The order of settings: first what the rest is about, and last what decides no result.
PLACES = {"format_version": -4, "kind": -3, "model": -2, "prompt": -1, "compute": 1}


class TaskEntry(Settings):
    name: Text
    path: Text


class ComputeParams(Settings):
    workers: Count | None = Field(default=None, description="null trains students on every core")
    scheduler: str | None = None


class ProjectParams(Settings):
    """What every params.yaml has. A section that dvc.yaml lists is required, as DVC needs it."""

    demo: bool = Field(default=False, description="true draws synthetic tasks, and marks results")
    tasks: Sequence[TaskEntry]
    features: EncoderSettings
    compute: ComputeParams = Field(default=ComputeParams(), description="a change reruns nothing")


def require_distinct(**lists: Iterable[object]) -> None:
    """Refuse a list that has an item twice. Each is given under its section's name."""
    for section, listed in lists.items():
        if repeated := [item for item, count in Counter(map(str, listed)).items() if count > 1]:
            raise ValueError(f"{section}: {repeated[0]} is listed twice. Keep one.")


def from_options(kind: type[Checked], assignments: list[str] | None, **given: object) -> Checked:
    """Settings from `--set NAME=VALUE`, and from those other options that were given."""
    document = {name: value for name, value in given.items() if value is not None}
    return checked(kind, changed(document, dict(map(assigned, assignments or []))), source="--set")


def assigned(assignment: str, template: str = "{}") -> tuple[str, Any]:
    """The name and the value of NAME=VALUE. The value is YAML, once it is put into `template`."""
    name, equals, value = assignment.partition("=")
    with suppress(YAMLError):
        if equals and name.strip():
            return name.strip(), YAML(typ="safe").load(template.format(value))
    raise LogitbankError(f"{assignment!r} must be NAME=VALUE, with a value that is YAML.")


def changed(document: Any, changes: Mapping[str, Any]) -> Any:
    """A copy of the document with these changes, named as `train.rate` or `tasks.0.epochs`."""
    document = deepcopy(document)
    for name, value in changes.items():
        *sections, last = name.split(".")
        section = document
        try:
            for part in sections:
                if isinstance(section, dict) and section.get(part) is None:
                    section[part] = {}
                section = section[part if isinstance(section, Mapping) else int(part)]
            section[last if isinstance(section, Mapping) else int(last)] = as_document(value)
        except (IndexError, TypeError, ValueError):
            raise LogitbankError(f"There is no setting {name}.") from None
    return document


def load_yaml(path: Path) -> Any:
    """The content of a YAML file, with its comments, so that it can be edited and saved."""
    try:
        return _yaml().load(read_text(path))
    except YAMLError as error:
        raise LogitbankError(f"{path} is not valid YAML: {error}") from None


def save_yaml(path: Path, document: Any) -> None:
    with publishing(path.resolve()) as draft:
        _yaml().dump(document, draft)


def as_document(value: Any) -> Any:
    """A value as YAML. An entry of a list, such as a task, shows only what it sets."""
    if isinstance(value, Settings):
        return settings_document(value)
    if isinstance(value, dict):
        return {_key(k): as_document(v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        items = CommentedSeq(map(_as_brief_document, value))
        if not any(isinstance(item, dict) for item in items):
            items.fa.set_flow_style()
        return items
    return DoubleQuotedScalarString(value) if isinstance(value, str) else value


def settings_document(settings: Settings, unused: Collection[str] = ()) -> CommentedMap:
    """Every setting as YAML, with its choices and its description as a comment.

    The `unused` sections show only what they set, and are left out where they are None.
    """
    document = CommentedMap()
    for name in sorted(type(settings).model_fields, key=lambda name: PLACES.get(name, 0)):
        value, comment = getattr(settings, name), _comment(type(settings).model_fields[name])
        if name not in unused:
            document[name] = as_document(value)
        elif value is not None:
            document[name] = _as_brief_document(value)
        if comment and name in document:
            document.yaml_add_eol_comment(f"# {comment}", name, column=0)
    return document


def _as_brief_document(value: Any) -> Any:
    """A value as YAML, without the settings that are at their defaults."""
    document = as_document(value)
    if isinstance(value, Settings):
        for name, field in type(value).model_fields.items():
            if getattr(value, name) == field.default:
                del document[name]
    return document


def _key(name: str) -> str:
    return DoubleQuotedScalarString(name) if name in BOOLEANS or ":" in name else name


def _comment(field: FieldInfo) -> str:
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    listed = f"{', '.join(choices[:-1])} or {choices[-1]}" if len(choices) > 1 else None
    return "; ".join(filter(None, [listed, field.description]))


class _Representer(RoundTripRepresenter):
    """Writes `null`, where ruamel would leave a blank."""


_Representer.add_representer(type(None), SafeRepresenter.represent_none)


def _yaml() -> YAML:
    yaml = YAML()
    yaml.Representer = _Representer
    yaml.preserve_quotes, yaml.width = True, 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    return yaml
