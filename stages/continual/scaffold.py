"""A new continual-learning project."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.task import read_task, set_without_images
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.methods import METHODS
from logitbank.pipeline.scoring.teacher_choice import find_teacher
from logitbank.pipeline.settings import checked, student_kind_for, unknown
from logitbank.stages.continual.graph import stages
from logitbank.stages.continual.migration import FORMAT_VERSION
from logitbank.stages.continual.params import ContinualParams
from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.project.layout import own_files
from logitbank.stages.project.params import changed
from logitbank.stages.project.pins import with_commit
from logitbank.stages.project.scaffold import (
    DEMO_TASKS,
    LVLM_PRESETS,
    PRESETS,
    demo,
    empty_sections,
    model_entry,
    task_entry,
)

DEFAULT_METHODS = ("lmt-rehearse", "lmt++", "lmt-recall", "ft")
DEMO_TEACHERS = ("teacher", "transfer.teachers.0")


def new_project(
    root: Path,
    tasks: Sequence[Path],
    teachers: Sequence[str],
    methods: Sequence[str],
    seeds: Sequence[int],
    preset: str | None,
    changes: Mapping[str, Any],
) -> ContinualProject:
    """The project that `init` writes: the defaults, then the preset, then the user's options."""
    entries: list[dict[str, str]] = []
    answers: set[str] = set()
    for task in map(read_task, tasks):
        entries.append(task_entry(root, task, [entry["name"] for entry in entries]))
        answers.update(task.answers())
    params: dict[str, Any] = empty_sections(ContinualParams) | {
        "format_version": FORMAT_VERSION,
        "demo": not tasks,
        "tasks": entries or DEMO_TASKS,
        "methods": DEFAULT_METHODS,
        "seeds": [0],
        "student": {"kind": student_kind_for(len(answers))},
    }
    if not (tasks or preset):
        params |= demo(params["tasks"])
        # The demo's settings for fitted heads suit only its own encoder.
        replaced = [name for name in DEMO_TEACHERS if f"{name}.model" in changes]
        changes = {f"{name}.fitted": None for name in replaced} | dict(changes)
    if preset:
        if preset not in PRESETS:
            raise LogitbankError(unknown("preset", preset, [*PRESETS, *LVLM_PRESETS]))
        params |= PRESETS[preset](params["tasks"])
    if not tasks:
        params["teacher"]["tested"] = False
    if any(map(set_without_images, tasks)):
        params["features"] |= {"encoder": IMPORTED, "views": 0}
        if all(map(set_without_images, tasks[1:])):
            params["teacher"]["model"] = IMPORTED
    params["methods"] = list(methods or params["methods"])
    params["seeds"] = list(seeds or params["seeds"])
    if teachers:
        teachers = [_in_teachers_folder(root, teacher) for teacher in teachers]
        for teacher in set(teachers) - {IMPORTED}:
            find_teacher(teacher)
        first, *others = (model_entry(root, teacher) for teacher in teachers)
        params["teacher"] |= {"model": first, "others": others, "fitted": None}
        # The demo's own transfer teacher stays, unless such a method was asked for.
        asked_for = [METHODS[name] for name in params["methods"] if name in METHODS]
        if (methods or preset) and any(method.transfer_source for method in asked_for):
            params["transfer"] = params.get("transfer", {}) | {"teachers": [first, *others]}
    elif "model" in params["teacher"]:
        params["teacher"]["model"] = with_commit(params["teacher"]["model"])
    # `--set` edits the file as it would have been written, with the defaults filled in.
    document = changed(params | checked(ContinualParams, params).model_dump(), changes)
    project = ContinualProject(checked(ContinualParams, document), stages, root)
    project.require_known_names()
    # Written out, so that they can be edited, and swept with `dvc exp run -S`.
    used: dict[str, Any] = {"options": _options_of(project)}
    if project.transfer_sources:
        used["transfer"] = project.params.transfer_settings
    return project.with_params(project.params.model_copy(update=used))


def _options_of(project: ContinualProject) -> dict[str, dict[str, Any]]:
    """The section `options`. A control has only those that were set, an ablation also its own."""
    with_options = [project.taught_method(method) for method in project.methods]
    names = dict.fromkeys(method.varies or method.name for method in with_options)
    options = {name: project.options[name].model_dump() for name in names}
    for method in with_options:
        shared = set(options[method.varies or method.name])
        if extra := project.options[method.name].model_dump(exclude=shared):
            options[method.name] = extra
    for name, given in project.params.options.items():
        for setting, value in given.items():
            options.setdefault(name, {}).setdefault(setting, value)
    for values in options.values():
        if values.get("distill") == {}:
            del values["distill"]
    return options


def _in_teachers_folder(root: Path, teacher: str) -> str:
    return next((str(root / f) for f in own_files(teacher) if (root / f).is_file()), teacher)
