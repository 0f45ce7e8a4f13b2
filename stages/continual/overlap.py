"""How each task of a project was split, and what it shares with the others."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from logitbank.pipeline.data.images.stills import twin_key
from logitbank.pipeline.data.rows import UNLABELLED, Row, in_split
from logitbank.pipeline.data.splits.overlap import SplitRecord, overlap_across
from logitbank.pipeline.data.task import Task, declares_overlap, with_signatures
from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.continual.step import Step, steps_of


def split_records(project: ContinualProject) -> dict[str, SplitRecord]:
    shared, retired = overlap_across(_rows_left(project)), project.frozen.get("overlap", {})
    records = {}
    for step in steps_of(project):
        recorded, name = step.prepared.split_record(), step.task.name
        how = recorded.how
        if "train" not in _splits_left(step):
            how += " Its training rows are gone, so no new row can be compared with them."
        overlap = [*recorded.overlap, *shared[name], *retired.get(name, [])]
        records[name] = SplitRecord(how, list(dict.fromkeys(overlap)))
    return records


def overlap_to_keep(step: Step, splits: Collection[str]) -> dict[str, list[str]]:
    """For frozen.json: the overlap that no row will show once these splits are retired."""
    rows, name = _rows_left(step.project), step.task.name
    before, earlier = overlap_across(rows), step.project.frozen.get("overlap", {})
    staying = [split for split in _splits_left(step) if split not in splits]
    after = overlap_across(rows | {name: _prepared_rows(step, staying)})
    kept = {
        task: {*earlier.get(task, []), *(set(before[task]) - set(after[task]))} for task in rows
    }
    return {task: sorted(phrases) for task, phrases in kept.items() if phrases}


def every_task(steps: list[Step], scan: Callable[[Step], Task]) -> list[Task]:
    """Each step's task: read by `scan`, or for a frozen step, what is left of its rows."""
    tasks = {step: scan(step) for step in steps if not step.frozen}
    images = {row.image_key for task in tasks.values() for row in task.with_unlabelled}
    for step in steps:
        if step.frozen:
            # What is left of it: the next task must not train on its test images.
            left = [_known_as(row, images) for row in _prepared_rows(step, step.splits)]
            rows = [row for row in left if row.split != UNLABELLED]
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
                unlabelled=in_split(left, UNLABELLED),
            )
    return [tasks[step] for step in steps]


def _known_as(row: Row, images: set[str]) -> Row:
    """The row under the key that `images` has, as a rescaled image's key has changed."""
    twin = twin_key(row.image_key)
    return replace(row, image_key=twin) if twin in images else row


def _rows_left(project: ContinualProject) -> dict[str, list[Row]]:
    return {step.task.name: _prepared_rows(step, _splits_left(step)) for step in steps_of(project)}


def _prepared_rows(step: Step, splits: Sequence[str]) -> list[Row]:
    """The splits' rows, with signatures from their images if they were frozen without any."""
    rows = step.rows_with_unlabelled(splits)
    if all(row.signature for row in rows):
        return rows
    # Not the task folder's memo, which must stay gone once the task is retired.
    with step.project.bank.digests(step.prepared.folder) as digests:
        return with_signatures(rows, digests)


def _splits_left(step: Step) -> list[str]:
    return [split for split in step.splits if step.prepared.rows_file(split).exists()]
