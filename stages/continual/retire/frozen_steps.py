"""Freezing the steps up to a task, and keeping them as they were."""

import json
from collections.abc import Iterable
from pathlib import Path

from logitbank.cache.bank import project_home
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import unshare
from logitbank.pipeline.settings import checked
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.students.own import Architecture, OwnStudent
from logitbank.stages.continual.frozen_settings import (
    read_params,
    require_frozen_settings,
    write_frozen,
)
from logitbank.stages.continual.overlap import overlap_to_keep
from logitbank.stages.continual.params import ContinualParams
from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.continual.step import RETIRED_SPLITS, Step, steps_of
from logitbank.stages.project.dvc_yaml import write_graph
from logitbank.stages.project.layout import PARAMS
from logitbank.stages.project.params import load_yaml, save_yaml
from logitbank.stages.project.provenance import Provenance
from logitbank.stages.project.stage import Stage


def last_frozen(step: Step) -> int:
    """The number of the last step that is frozen once this step's task is retired."""
    return max(step.number, step.project.params.frozen_steps)


def frozen_with(step: Step) -> list[Stage]:
    """The stages that are frozen once this step's task is retired."""
    return [s for s in step.project.stages if s.number and s.number <= last_frozen(step)]


def frozen_student(project: ContinualProject) -> Checkpoint | None:
    """A student of a frozen step, if any. Any will do, as all share architecture and encoders."""
    if not project.params.frozen_steps:
        return None
    return Checkpoint(Step(project, 1).model(project.params.methods[0], project.params.seeds[0]))


def require_frozen_steps(project: ContinualProject) -> None:
    """Refuse frozen steps whose settings or outputs have changed since they were frozen."""
    require_frozen_settings(project.params, project.options, project.frozen)
    if project.frozen:
        from logitbank.stages.project import dvc

        dvc.require_frozen_outputs(project.frozen.get("outputs", {}))
    if isinstance(project.student, OwnStudent) and (trained := frozen_student(project)):
        _require_same_student(project.student, trained.settings)


def _require_same_student(now: OwnStudent, then: Architecture) -> None:
    """Refuse a change to the user's student class, with which frozen students are loaded."""
    if now == then:
        return
    change = f"The file of the student {now.kind}, or one that it imports, has changed"
    if isinstance(then, OwnStudent) and then.source == now.source:
        change = f"The settings under `student` were {json.dumps(then.settings)}, and have changed"
    raise LogitbankError(
        f"{change}. That would need the training rows of a task that is retired. "
        "Undo it; Git may have the earlier version."
    )


def require_retired_tasks_gone(project: ContinualProject) -> None:
    """Refuse a retired task's data, as in a clone or an experiment from before it was retired."""
    provenance = Provenance.of(project_home())
    for step in steps_of(project):
        name, extent = step.task.name, step.task.retired
        is_owed = extent and name in provenance.folders and provenance.retired.get(name) != extent
        if is_owed or any(folder.exists() for folder in step.retired_folders):
            raise LogitbankError(
                f"params.yaml marks {name} as retired, but this copy of the project may still "
                "have its data. Run `logitbank retire` for it here."
            )
    is_experiment_copy = project_home().resolve() != Path.cwd()
    if is_experiment_copy:
        here = {task.name: task.retired for task in project.params.tasks}
        for task in checked(ContinualParams, load_yaml(project_home() / PARAMS)).tasks:
            if task.retired and here.get(task.name, task.retired) != task.retired:
                raise LogitbankError(
                    f"This experiment is from before {task.name} was retired. Queue it again."
                )


def require_freezable(step: Step) -> None:
    from logitbank.stages.project import dvc

    project = step.project
    require_frozen_steps(project)
    unfrozen = [earlier for earlier in step.so_far if not earlier.frozen]
    to_freeze = [stage for stage in frozen_with(step) if not stage.frozen]
    behind = dvc.out_of_date([stage.name for stage in to_freeze]) if to_freeze else []
    if not behind and _has_edited_student(step):
        behind = [f"train-student-{step.number}"]
    if behind := behind or [
        f"prepare-{earlier.number}" for earlier in unfrozen if _is_edited(earlier)
    ]:
        raise LogitbankError(
            f"The stage {behind[0]} is not up to date, and could never run once {step.task.name} "
            "is retired. Run `dvc repro` first."
        )


def freeze(step: Step, extent: str) -> ContinualProject:
    """Freeze the steps up to this one, and return the project as params.yaml now has it."""
    from logitbank.stages.project import dvc

    project, last = step.project, last_frozen(step)
    outputs = dvc.locked_outputs([stage.name for stage in frozen_with(step)])
    overlap = overlap_to_keep(step, RETIRED_SPLITS[extent])
    write_frozen(project.params, project.options, last, outputs, overlap)
    document = load_yaml(PARAMS)
    document["tasks"][step.number - 1]["retired"] = extent
    save_yaml(PARAMS, document)
    write_graph(frozen := project.with_params(read_params(document, project.root)))
    return frozen


def keep_second_copies(stages: Iterable[Stage]) -> None:
    """Unlink the stages' outputs from DVC's cache, as frozen outputs cannot be made again."""
    for out in (out for stage in stages for out in stage.outs()):
        unshare(out)


def _has_edited_student(step: Step) -> bool:
    """Whether the user's student changed since training. DVC sees that only after a survey."""
    params, student = step.project.params, step.project.student
    if not isinstance(student, OwnStudent):
        return False
    return step.checkpoint(params.methods[0], params.seeds[0]).settings != student


def _is_edited(step: Step) -> bool:
    """Whether the task's rows changed since `prepare`. DVC sees that only after a survey.

    A task whose files are deleted already does not count as edited.
    """
    task = step.project.scanned(step.task)
    versions = task.with_unlabelled, step.rows_with_unlabelled(step.splits)
    # An earlier release prepared neither sizes nor boxes.
    with_boxes = any(row.size for row in versions[1])
    now, then = (
        {(row.key, row.answer, row.split, with_boxes and row.box) for row in rows}
        for rows in versions
    )
    return not task.problems and now != then
