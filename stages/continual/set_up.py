"""A project's settings as the report gives them: complete, and without a path of this machine."""

import json
from pathlib import PurePath
from typing import Any

from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.project.pins import pinned

MODEL_SETTINGS = {"model", "encoder", "text_encoder", "teacher"}


def set_up(project: ContinualProject) -> dict[str, str]:
    """By section of params.yaml. A teacher that no method uses is left out."""
    params = project.params
    unused = {"teacher": not project.uses_vlm, "transfer": not project.transfer_sources}
    left_out = {"compute", "options", "tasks", *(name for name, skip in unused.items() if skip)}
    sections = params.model_dump(exclude=left_out)
    if project.transfer_sources:
        sections["transfer"] = params.transfer_settings.model_dump()
    for step, task in enumerate(params.tasks, 1):
        sections[f"task {step}"] = task.model_dump(exclude={"path"}, exclude_none=True)
    sections |= {f"options.{name}": project.options[name].model_dump() for name in params.methods}
    return {name: _in_words(project, name, value) for name, value in sections.items()}


def _in_words(project: ContinualProject, name: str, value: Any) -> str:
    def nested(name: str, value: Any) -> str:
        text = _in_words(project, name, value)
        return f"({text})" if isinstance(value, dict) else text

    if isinstance(value, dict):
        return "; ".join(
            f"{own}: {nested(own, v)}" for own, v in value.items() if v not in ([], {})
        )
    if isinstance(value, list | tuple):
        return ", ".join(nested(name, item) for item in value)
    if isinstance(value, str) and name in MODEL_SETTINGS:
        is_local = PurePath(value).is_absolute() or value.startswith(("..", "~"))
        return PurePath(value).name if is_local else pinned(value, project.root)
    return value if isinstance(value, str) else json.dumps(value)
