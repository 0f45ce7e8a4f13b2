"""frozen.json: the settings that a project's frozen steps were trained with, and their outputs."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import read_versioned, write_versioned
from logitbank.cache.software import software
from logitbank.pipeline.settings import STUDENT_KINDS, Settings, checked
from logitbank.stages.continual.migration import with_old_defaults
from logitbank.stages.continual.params import ContinualParams
from logitbank.stages.project.layout import FROZEN

FORMAT_VERSION = 1
STEPS = "tasks and train"
Options = Mapping[str, Settings]  # by method


def read_params(document: Any, root: Path) -> ContinualParams:
    """The content of a project's params.yaml. What it leaves out keeps its frozen value, if any."""
    params = checked(ContinualParams, document)
    if not params.frozen_steps:
        return params
    frozen = read_frozen(root)
    train = {
        name: value
        for task, recorded in zip(params.tasks, frozen[STEPS], strict=False)
        for name, value in recorded.items()
        if getattr(task, name, None) is None
    }
    sections = {"train": train, "distill": frozen["distill"]}
    # The defaults of the user's own student are in its file, which is frozen too.
    if {params.student.kind, frozen["student"]["kind"]} <= set(STUDENT_KINDS):
        sections["student"] = frozen["student"]
    updated = {}
    for name, recorded in sections.items():
        section = getattr(params, name)
        values = section.model_dump() | still_known(recorded, type(section)) | dict(document[name])
        updated[name] = checked(type(section), values, name)
    return params.model_copy(update=updated)


def read_frozen(root: Path) -> dict[str, Any]:
    """The record. A setting that is newer than it was, in effect, at its first default."""
    if not (root / FROZEN).exists():
        raise LogitbankError(
            f"A task is retired, and {root / FROZEN} is missing. Nothing can make it again: "
            "restore it from Git or from a backup. Where the task was retired, `logitbank retire` "
            "for it puts a copy back."
        )
    record = read_versioned(root / FROZEN, FORMAT_VERSION)
    for name in record["methods"]:
        record[f"options.{name}"].setdefault("distill", {})
    return record | {
        # Whether the first steps were frozen before 0.3.0, when every ViT got 224 pixels.
        "old_sizes": record.get("old_sizes", True),
        "student": with_old_defaults("student", record["student"]),
        STEPS: [with_old_defaults("train", step) for step in record[STEPS]],
    }


def write_frozen(
    params: ContinualParams, options: Options, last: int, outputs: object, overlap: object
) -> None:
    """Record the settings of steps 1 to `last`, their entries in dvc.lock and their overlap."""
    record = {
        **params.model_dump(include={"methods", "seeds", "student", "distill"}),
        **{f"options.{name}": options[name].model_dump() for name in params.methods},
        STEPS: [
            {"name": task.name, **params.training_of(task).model_dump()}
            for task in params.tasks[:last]
        ],
    }
    record |= {"outputs": outputs, "overlap": overlap, "software": software()}
    record["old_sizes"] = bool(params.frozen_steps) and read_frozen(Path())["old_sizes"]
    write_versioned(FROZEN, record, FORMAT_VERSION)


def still_known(recorded: dict[str, Any], kind: type[Settings]) -> dict[str, Any]:
    return {name: value for name, value in recorded.items() if name in kind.model_fields}


def require_frozen_settings(
    params: ContinualParams, options: Options, frozen: dict[str, Any]
) -> None:
    """Refuse any setting that would have the frozen steps trained again."""
    last = params.frozen_steps
    if last and (change := next(_changes(params, options, frozen), None)):
        raise LogitbankError(
            f"{change} would need the training rows of {params.tasks[last - 1].name}, which is "
            f"retired. Undo it ({FROZEN} has the settings of steps 1 to {last}). A later task can "
            "still have its own rate and epochs."
        )


def _changes(params: ContinualParams, options: Options, then: dict[str, Any]) -> Iterator[str]:
    for section, listed in params.model_dump(include={"methods", "seeds"}).items():
        added = [item for item in listed if item not in then[section]]
        yield from (f"Adding {json.dumps(item)} to `{section}`" for item in added)
    names = [step["name"] for step in then[STEPS]]
    if names != [task.name for task in params.tasks[: len(names)]]:
        yield f"Changing the first tasks from {', '.join(names)}"
    if params.student.kind != (kind := then["student"]["kind"]):
        yield f'Changing `student.kind` from "{kind}" to "{params.student.kind}"'
    elif isinstance(params.student, Settings):
        yield from _changed("student", params.student, then["student"])
    yield from _changed("distill", params.distill, then["distill"])
    for name in params.methods:
        # A setting that a later release added had no part in the frozen steps, so it is free.
        recorded = options[name].model_dump() | then[f"options.{name}"]
        yield from _changed(f"options.{name}", options[name], recorded)
    for task, recorded in zip(params.tasks, then[STEPS], strict=False):
        training = params.training_of(task)
        yield from _changed("train", training, training.model_dump() | recorded)


def _changed(section: str, now: Settings, recorded: dict[str, Any]) -> Iterator[str]:
    """Each setting of a section that differs from the record, in words."""
    then = now.model_validate(still_known(recorded, type(now))).model_dump()
    for name, value in now.model_dump().items():
        if value != then[name]:
            before, after = json.dumps(then[name]), json.dumps(value)
            yield f"Changing `{section}.{name}` from {before} to {after}"
