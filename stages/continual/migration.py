"""Keeping the values of a params.yaml that was written before the defaults changed.

Such a file has no `format_version`. What it leaves out is always read with its old value, so an
old commit, an old experiment or another project on the bank means what it meant. `write-dvc`
writes those values into it. A stage cannot do that, as DVC has read the file by then.
"""

from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

from logitbank.cache.errors import LogitbankError, require_format
from logitbank.pipeline.defaults import DINOV2, PROMPT, RESNET, SMOLVLM
from logitbank.pipeline.settings import STUDENT_KINDS, Settings
from logitbank.stages.project.layout import PARAMS
from logitbank.stages.project.params import as_document, changed, load_yaml, save_yaml

FORMAT_VERSION = 2
VERSION_COMMENT = "of this file; keep it as it is"
# By section, the defaults of version 1 that can differ from today's.
OLD_DEFAULTS: dict[str, dict[str, Any]] = {
    "features": {"encoder": RESNET, "grid": 5},
    "teacher": {"model": SMOLVLM, "tested": False, "prompt": PROMPT},
    "student": {"kind": "light", "width": 96, "heads": 4, "layers": 2, "dropout": 0.1},
    "train": {"rate": 1e-3, "epochs": 10, "weight_decay": 0.0, "curves": False},
}
OLD_EWC_RATE_FACTOR = 0.3  # of `ewc++`, with every student
TEACHER_LISTS = ("others", "teachers", "other_teachers", "transfer_teachers")


def with_old_defaults(section: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """A section of version 1, with what it leaves out. A user's student has its own defaults."""
    filled = OLD_DEFAULTS[section] | dict(given)
    return dict(given) if section == "student" and filled["kind"] not in STUDENT_KINDS else filled


def migrated(document: Mapping[str, Any]) -> dict[str, Any]:
    """The content of a params.yaml of any version, as the present version would say it."""
    document = changed(document, _old_nested(document))
    filled = {name: with_old_defaults(name, document[name]) for name in _old_sections(document)}
    return {**document, **filled, "format_version": FORMAT_VERSION}


def require_migrated(file: Path) -> None:
    """Refuse an old file that leaves out a setting whose default has changed."""
    if left_out := _left_out(load_yaml(file)):
        raise LogitbankError(
            f"{PARAMS} is from an earlier release, and leaves out settings whose defaults have "
            f"changed: {', '.join(map('.'.join, left_out))}. Run `logitbank write-dvc`, which "
            "writes their old values into it, and then `dvc repro` again. For today's defaults "
            f"instead, add the line `format_version: {FORMAT_VERSION}`."
        )


def migrate(file: Path, params: Settings) -> list[str]:
    """Bring an old file up to date, and return the names of the settings that it gained.

    The values come from `params`, as it was read, because a frozen step's overrule the defaults.
    """
    document = load_yaml(file)
    if _is_current(document):
        return []
    left_out, nested = _left_out(document), _old_nested(document)
    document = changed(document, nested)
    # At the top of a section, as a comment at its end belongs to the next one.
    for section, name in reversed(left_out):
        document[section].insert(0, name, as_document(getattr(getattr(params, section), name)))
    document.insert(0, "format_version", FORMAT_VERSION, comment=VERSION_COMMENT)
    save_yaml(file, document)
    return [*map(".".join, left_out), *nested]


def changed_from_old_defaults(section: str, settings: Any) -> dict[str, Any]:
    """The settings that differ from version 1's defaults, which stored digests were made from."""
    old = OLD_DEFAULTS.get(section, {}) if isinstance(settings, Settings) else {}
    values = settings.model_dump(include=set(old))
    differing = {name: value for name, value in values.items() if value != old[name]}
    return settings.model_dump(exclude=set(old), exclude_defaults=True) | differing


def _is_current(document: Mapping[str, Any]) -> bool:
    version = document.get("format_version", 1)
    require_format(PARAMS, version, FORMAT_VERSION)
    return version == FORMAT_VERSION


def _old_sections(document: Mapping[str, Any]) -> list[str]:
    """Those that need old defaults. One that is missing or malformed is refused later, by name."""
    sections = () if _is_current(document) else OLD_DEFAULTS
    return [name for name in sections if isinstance(document.get(name), Mapping)]


def _old_nested(document: Mapping[str, Any]) -> dict[str, Any]:
    return _old_prompts(document) | _old_options(document) | _old_heads(document)


def _old_heads(document: Mapping[str, Any]) -> dict[str, Any]:
    """The change that keeps the heads on DINOv2 from taking the student's settings."""
    if not {"features", "teacher"} <= set(_old_sections(document)):
        return {}
    features, teacher = with_old_defaults("features", document["features"]), document["teacher"]
    is_shared = teacher.get("model") == features["encoder"] == DINOV2 and not teacher.get("fitted")
    tasks = _numbered(document, "tasks")
    unnamed = [name for name, task in tasks.items() if not _names_teacher(task)]
    if not is_shared or len(unnamed) == len(tasks):
        return {"teacher.fitted": True} if is_shared else {}
    # A task's own teacher would be fitted too, so the other tasks name theirs instead.
    return {f"{name}.teacher": DINOV2 for name in unnamed}


def _names_teacher(task: object) -> bool:
    return not isinstance(task, Mapping) or bool(task.get("teacher"))


def _old_prompts(document: Mapping[str, Any]) -> dict[str, Any]:
    """The changes that give each listed teacher of an old file the prompt that it left out."""
    if _is_current(document):
        return {}
    sections = {name: document.get(name) for name in ("teacher", "transfer")}
    sections |= _numbered(document, "tasks")
    changes: dict[str, Any] = {}
    for (place, section), name in product(sections.items(), TEACHER_LISTS):
        for entry, teacher in _numbered(section, name).items():
            if isinstance(teacher, str):
                changes[f"{place}.{entry}"] = {"model": teacher, "prompt": PROMPT}
            elif isinstance(teacher, Mapping) and "prompt" not in teacher:
                if teacher.get("fitted"):
                    continue  # No model with another default could be fitted then.
                changes[f"{place}.{entry}.prompt"] = PROMPT
    return changes


def _old_options(document: Mapping[str, Any]) -> dict[str, Any]:
    """The same for the options of `ewc++`, unless a task is retired: frozen.json has them then."""
    tasks, options = _numbered(document, "tasks").values(), document.get("options")
    is_frozen = any(isinstance(task, Mapping) and task.get("retired") for task in tasks)
    if _is_current(document) or is_frozen:
        return {}
    is_listed = "ewc++" in _numbered(document, "methods").values()
    given = options.get("ewc++", {}) if is_listed and isinstance(options, Mapping) else None
    is_left_out = isinstance(given, Mapping) and "rate_factor" not in given
    return {"options.ewc++.rate_factor": OLD_EWC_RATE_FACTOR} if is_left_out else {}


def _numbered(section: Any, name: str) -> dict[str, Any]:
    """The items of a section's list, as `name.0` and so on. A malformed one is refused later."""
    items = section.get(name) if isinstance(section, Mapping) else None
    return {f"{name}.{n}": item for n, item in enumerate(items)} if isinstance(items, list) else {}


def _left_out(document: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The section and the name of each setting that takes an old default."""
    return [
        (section, name)
        for section in _old_sections(document)
        for name in with_old_defaults(section, document[section])
        if name not in document[section]
    ]
