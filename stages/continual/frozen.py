"""frozen.json: the settings that a project's frozen steps were trained with, and their outputs."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import read_versioned, write_versioned
from logitbank.cache.software import software
from logitbank.pipeline.settings import Settings
from logitbank.stages.project.layout import FROZEN

if TYPE_CHECKING:
    from logitbank.stages.continual.project import Project

FORMAT_VERSION = 1
STEPS = "tasks and train"


def read_frozen(root: Path) -> dict[str, Any]:
    if not (root / FROZEN).exists():
        raise LogitbankError(
            f"A task is retired, and {root / FROZEN} is missing. Nothing can make it again: "
            "restore it from Git or from a backup."
        )
    return read_versioned(root / FROZEN, FORMAT_VERSION)


def write_frozen(project: "Project", last: int, outputs: object, overlap: object) -> None:
    """With dvc.lock's entries for steps 1 to `last`, and the overlap that no row will show."""
    params = project.params
    record = {
        **params.model_dump(include={"methods", "seeds", "student", "distill"}),
        **{f"options.{name}": project.options[name].model_dump() for name in params.methods},
        STEPS: [
            {"name": step.task.name, **step.train_settings.model_dump()}
            for step in project.steps[:last]
        ],
    }
    record |= {"outputs": outputs, "overlap": overlap, "software": software()}
    write_versioned(project.root / FROZEN, record, FORMAT_VERSION)


def still_known(recorded: dict[str, Any], kind: type[Settings]) -> dict[str, Any]:
    return {name: value for name, value in recorded.items() if name in kind.model_fields}


def with_frozen_values(settings: Settings, recorded: dict[str, Any]) -> Any:
    """What params.yaml leaves out keeps its frozen value, whatever a later release's default."""
    given = settings.model_dump(exclude_unset=True)
    return settings.model_validate(still_known(recorded, type(settings)) | given)


def require_frozen_settings(project: "Project") -> None:
    """Refuse any setting that would have the frozen steps trained again."""
    if not project.params.frozen_steps:
        return
    if change := next(_changes(project), None):
        last = project.steps[project.params.frozen_steps[-1] - 1]
        raise LogitbankError(
            f"{change} would need the training rows of {last.task.name}, which is retired. Undo it "
            f"({FROZEN} has the settings of steps 1 to {last.number}). A later task can still "
            "have its own rate and epochs."
        )


def _changes(project: "Project") -> Iterator[str]:
    params, then = project.params, project.frozen
    for section, listed in params.model_dump(include={"methods", "seeds"}).items():
        added = [item for item in listed if item not in then[section]]
        yield from (f"Adding {json.dumps(item)} to `{section}`" for item in added)
    names = [step["name"] for step in then[STEPS]]
    if names != [task.name for task in params.tasks[: len(names)]]:
        yield f"Changing the first tasks from {', '.join(names)}"
    yield from _changed("student", params.student, then["student"])
    yield from _changed("distill", params.distill, then["distill"])
    for name in params.methods:
        yield from _changed(f"options.{name}", project.options[name], then[f"options.{name}"])
    for step, recorded in zip(project.steps, then[STEPS], strict=False):
        yield from _changed("train", step.train_settings, recorded)


def _changed(section: str, now: Settings, recorded: dict[str, Any]) -> Iterator[str]:
    """A setting that a later release added was, in effect, at its default."""
    then = now.model_validate(still_known(recorded, type(now))).model_dump()
    for name, value in now.model_dump().items():
        if value != then[name]:
            before, after = json.dumps(then[name]), json.dumps(value)
            yield f"Changing `{section}.{name}` from {before} to {after}"
