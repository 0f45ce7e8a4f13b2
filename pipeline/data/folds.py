"""Dividing a study's groups into folds, so that each is held out once."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.splits.overlap import name_among_tasks
from logitbank.pipeline.data.task import Task
from logitbank.pipeline.data.text import counted

USUAL_FOLDS = 5
log = logging.getLogger(__name__)


def folds_of(tasks: Sequence[Task], count: int | None = None) -> list[list[Task]]:
    """For each fold, the tasks with that fold's groups as their test rows.

    In the other groups, validation rows stay so, and all other labelled rows are trained on.
    Without a `count`, there are five folds, or as many as the task with the fewest groups allows.
    """
    tasks = list(map(_without_stray_frames, tasks))
    group_of = _groups_by_image(tasks)
    # By group, its share of each task's rows.
    shares: dict[str, list[float]] = {}
    for n, task in enumerate(tasks):
        for row in task.rows:
            shares.setdefault(group_of[row.image_key], [0] * len(tasks))[n] += 1 / len(task.rows)
    sizes = np.count_nonzero(list(shares.values()), axis=0)
    count = count or max(2, min(USUAL_FOLDS, int(sizes.min())))
    if sizes.min() < count:
        remedy = f"Give --folds {sizes.min()}." if sizes.min() > 1 else "Add another to it."
        raise LogitbankError(
            f"{tasks[sizes.argmin()].folder} has {counted(int(sizes.min()), 'group')} (videos, "
            f"patients or single images), which is too few for {count} folds. {remedy}"
        )
    fold_of, folds = _balanced(shares, count), []
    for fold in range(count):
        held_out = {image for image, group in group_of.items() if fold_of.get(group) == fold}
        folds.append([_holding_out(task, held_out) for task in tasks])
        for task, size in zip(folds[-1], sizes, strict=True):
            task.how_split = (
                f"Each of its {size:,} groups or single images is tested in one of {count} folds. "
                "The task's given test rows count as any others."
            )
            if lacking := {"train", "test"} - {row.split for row in task.rows}:
                raise LogitbankError(
                    f"{task.folder} has too few groups for {count} folds: fold {fold + 1} would "
                    f"have no {min(lacking)} rows of it. Validation rows are never trained on."
                )
    return folds


def _without_stray_frames(task: Task) -> Task:
    """The task without those unlabelled frames that could be from any of its videos."""
    if not any(row.group for row in task.rows):
        return task
    labelled = {row.image_key for row in task.rows}
    placed = [frame for frame in task.unlabelled if frame.group or frame.image_key in labelled]
    if stray := len(task.unlabelled) - len(placed):
        log.warning(
            "Warning: every fold leaves out %s of %s for lack of a group.",
            counted(stray, "unlabelled row"),
            task.folder.name,
        )
    return replace(task, unlabelled=placed)


def _groups_by_image(tasks: Sequence[Task]) -> dict[str, str]:
    """Each image's group, named by its first image's key. Groups that share an image are one."""
    joined = DisjointSet()
    for n, task in enumerate(tasks):
        for row in task.with_unlabelled:
            joined.add(image := ("image", row.image_key))
            if row.group:
                joined.add(group := ("group", name_among_tasks(row, "group", n)))
                joined.merge(image, group)
    groups = ([key for kind, key in members if kind == "image"] for members in joined.subsets())
    return {image: first for images in groups for first in [min(images)] for image in images}


def _balanced(shares: dict[str, list[float]], count: int) -> dict[str, int]:
    """Each group's fold. Largest first, each goes where its tasks have the fewest rows so far."""
    loads, fold_of = np.zeros((count, len(next(iter(shares.values()))))), {}
    for group in sorted(shares, key=lambda group: (-sum(shares[group]), group)):
        fold_of[group] = fold = int((loads @ shares[group]).argmin())
        loads[fold] += shares[group]
    return fold_of


def _holding_out(task: Task, images: set[str]) -> Task:
    def split_of(row: Row) -> str:
        return "test" if row.image_key in images else "val" if row.split == "val" else "train"

    return replace(
        task,
        rows=[replace(row, split=split_of(row)) for row in task.rows],
        unlabelled=[frame for frame in task.unlabelled if frame.image_key not in images],
    )
