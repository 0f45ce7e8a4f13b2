"""Checking a project's inputs, and writing the digests that its stages depend on.

DVC trusts a file's size and date, so it watches these digests and not the files themselves.
"""

import difflib
import logging
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import write_json
from logitbank.cache.keys import digest
from logitbank.pipeline.data.checking import findings
from logitbank.pipeline.data.images import twin_key
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.task import (
    Problem,
    Task,
    declares_overlap,
    list_problems,
    require_images,
    scan_task,
)
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.stages.continual import graph
from logitbank.stages.continual.code_stamps import code_stamps
from logitbank.stages.continual.project import Project
from logitbank.stages.continual.step import Step
from logitbank.stages.continual.tuned import require_fair, validation_rows
from logitbank.stages.project.layout import INPUTS

WARNINGS_SHOWN = 5
log = logging.getLogger(__name__)


def every_task(project: Project, bank: Bank | None) -> dict[Step, Task]:
    steps = project.steps
    tasks = {step: scan_task(step.task_folder, bank) for step in steps if not step.frozen}
    images = {row.image_key for task in tasks.values() for row in task.rows}
    for step in steps:
        if step.frozen:
            # What is left of it: the next task must not train on its test images.
            rows = [_known_as(row, images) for split in step.splits for row in step.rows(split)]
            declared = step.prepared.declares_overlap() or declares_overlap(step.task_folder)
            how = step.prepared.split_record().how
            tasks[step] = Task(
                step.task_folder,
                rows,
                listed_answers=Counter(row.answer for row in rows),
                listed_rows=len(rows),
                how_split=how,
                declares_overlap=declared,
                frozen=True,
            )
    return {step: tasks[step] for step in steps}


def _known_as(row: Row, images: set[str]) -> Row:
    """A frozen step may know a rescaled image by the key that it had before."""
    twin = twin_key(row.image_key)
    return replace(row, image_key=twin) if twin in images else row


def scan_tasks(project: Project, bank: Bank | None) -> tuple[dict[Step, Task], dict[Step, Any]]:
    """The tasks of the steps that can still run, and what `check` says of them."""
    tasks = every_task(project, bank)
    known = {a for step in tasks if step.frozen for a in step.prepared.answer_counts()}
    reports = dict(zip(tasks, findings(list(tasks.values()), known), strict=True))
    shown = {step: r for step, r in reports.items() if not step.frozen or r["overlap"]}
    return {step: task for step, task in tasks.items() if not step.frozen}, shown


def write_stamps(project: Project, bank: Bank) -> None:
    tasks, reports = scan_tasks(project, bank)
    errors = {step: [Problem(**found) for found in reports[step]["errors"]] for step in tasks}
    if broken := [list_problems(tasks[step], own) for step, own in errors.items() if own]:
        raise LogitbankError("\n".join(broken))
    for step, report in reports.items():
        warn(step.task.name, report)
    stamps = {graph.code_stamp(kind): stamp for kind, stamp in code_stamps(project).items()}
    # The report states what tasks share with training rows, which it does not depend on.
    overlap = [report["overlap"] for report in reports.values()]
    stamps[graph.code_stamp("report")] = digest([stamps[graph.code_stamp("report")], overlap])
    for step, task in tasks.items():
        task.split("train")
        rows = [[row.image, row.key, row.answer, row.split, row.group] for row in task.rows]
        split = [asdict(task.split_record), task.declares_overlap]
        stamps[graph.task_stamp(step)] = digest([rows, split])
    stamps[INPUTS / "encoder.json"] = _encoder_stamp(project, tasks, bank)
    stamps |= _teacher_stamps(project, tasks, bank)
    for path, stamp in stamps.items():
        write_json(path, {"fingerprint": stamp})


def warn(task: str, report: dict[str, Any]) -> None:
    for found in report["warnings"][:WARNINGS_SHOWN]:
        log.warning("Warning: %s, %s", task, Problem(**found))
    if (more := len(report["warnings"]) - WARNINGS_SHOWN) > 0:
        log.warning("Warning: %s has %d more, which `logitbank check` lists", task, more)
    for overlap in report["overlap"]:
        log.warning("Warning: in %s, %s. The results will say so", task, overlap)
    if "test" not in report["splits"]:
        log.warning("Warning: %s has no test rows, so the results will leave it out", task)


def _encoder_stamp(project: Project, tasks: dict[Step, Task], bank: Bank) -> str:
    if project.params.features.encoder == IMPORTED:
        from logitbank.pipeline.scoring.imported import imported_features

        stamps, encoders = [], {}
        for task in tasks.values():
            features = imported_features(task.folder)
            features.positions([row.image_key for row in task.rows])
            stamps.append(features.checksum)
            encoders[features.fingerprint] = features.encoder
        stamp = digest(stamps)
    else:
        for task in tasks.values():
            require_images(task.folder, f"Set `features.encoder` to {IMPORTED}, for every task.")
        recipe = project.encoder(bank).recipe
        stamp = digest(recipe)
        encoders = {stamp: recipe}
    if project.params.frozen_steps:
        method, seed = project.runs[0]
        student = Checkpoint(project.steps[0].model(method.name, seed))
        if not all(map(student.takes, encoders.values())):
            used = student.about["features"]["encoder"]
            name = "@".join(filter(None, [used["name"], used["revision"]]))
            grid = f", and `features.grid` to {used['grid']}" if "grid" in used else ""
            raise LogitbankError(
                f"The frozen steps had other features. Set `features.encoder` to {name}{grid}."
            )
    if len(encoders) > 1:
        raise LogitbankError(
            "The tasks' features come from different encoders, and cannot be mixed."
        )
    return stamp


def _teacher_stamps(project: Project, tasks: dict[Step, Task], bank: Bank) -> dict[Path, str]:
    rows = {step.number: task.rows for step, task in tasks.items()}
    stamps, found = {}, dict[str, VlmSpec]()
    for step, task in tasks.items():
        teacher: Any = None
        taught = step.number > 1 and project.uses_vlm
        if taught and step.has_imported_teacher:
            teacher = _imported_fingerprint(task)
        elif taught:
            if step.teacher_name not in found:
                found[step.teacher_name] = step.teacher(bank)
            spec = found[step.teacher_name]
            if spec.adapter:
                require_fair(spec.adapter, step, rows)
            held_out = validation_rows(spec.adapter, step, task.rows)
            teacher = [spec.name, spec.recipe, [[row.key, row.answer] for row in held_out]]
        stamps[graph.teacher_stamp(step)] = digest(teacher)
    answers = [answer for task in tasks.values() for answer in task.listed_answers]
    for spelled in project.params.teacher.spellings.keys() - answers if found else ():
        for meant in difflib.get_close_matches(spelled, answers, n=1, cutoff=0.9):
            log.warning("Warning: teacher.spellings has %r. Did you mean %r?", spelled, meant)
    return stamps


def _imported_fingerprint(task: Task) -> str:
    from logitbank.pipeline.scoring.imported import imported_scores

    store = imported_scores(task.folder)
    store.read([row.key for row in task.split("train")], store.labels[:1])
    return store.fingerprint
