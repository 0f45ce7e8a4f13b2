"""Holding a project to the settings that its frozen steps were trained with."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import read_json
from logitbank.stages.project.project import Project

FROZEN = Path("frozen.json")


def frozen_settings(project: Project, last: int) -> dict[str, Any]:
    params = project.params
    sections = {"methods", "seeds", "student", "distill"}
    tasks = [{"name": s.task.name, **s.train_settings.model_dump()} for s in project.steps[:last]]
    options = {f"options.{name}": project.options[name].model_dump() for name in params.methods}
    return {**params.model_dump(include=sections), **options, "tasks and train": tasks}


def require_frozen_settings(project: Project) -> None:
    """Refuse any setting that would have the frozen steps trained again."""
    if not project.params.frozen_steps:
        return
    then = read_json(project.root / FROZEN)
    now = frozen_settings(project, len(then["tasks and train"]))
    for change in _changes(then, now):
        last = project.steps[project.params.frozen_steps[-1] - 1]
        raise LogitbankError(
            f"{change} would need the training rows of {last.task.name}, which is retired. Undo it "
            f"({FROZEN} has the settings of steps 1 to {last.number}). A later task can still "
            "have its own rate and epochs."
        )


def _changes(then: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    for section, value in now.items():
        if section in ("methods", "seeds"):
            added = [item for item in value if item not in then[section]]
            yield from (f"Adding {json.dumps(item)} to `{section}`" for item in added)
        elif value != then.get(section, value):
            yield f"The change to `{section}`"
