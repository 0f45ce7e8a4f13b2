"""How each task of a project was split, and what it shares with the others."""

from collections.abc import Collection

from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.splits import SplitRecord, overlap_across
from logitbank.stages.continual.project import Project
from logitbank.stages.continual.step import Step


def split_records(project: Project) -> dict[str, SplitRecord]:
    shared, retired = overlap_across(_rows_left(project)), project.frozen.get("overlap", {})
    records = {}
    for step in project.steps:
        own, name = step.prepared.split_record(), step.task.name
        how = own.how
        if "train" not in _splits_left(step):
            how += " Its training rows are gone, so no new row can be compared with them."
        overlap = [*own.overlap, *shared[name], *retired.get(name, [])]
        records[name] = SplitRecord(how, list(dict.fromkeys(overlap)))
    return records


def overlap_to_keep(step: Step, splits: Collection[str]) -> dict[str, list[str]]:
    """For frozen.json: the overlap that no row will show once these splits are retired."""
    rows, name = _rows_left(step.project), step.task.name
    before, earlier = overlap_across(rows), step.project.frozen.get("overlap", {})
    after = overlap_across(rows | {name: [row for row in rows[name] if row.split not in splits]})
    kept = {
        task: {*earlier.get(task, []), *(set(before[task]) - set(after[task]))} for task in rows
    }
    return {task: sorted(phrases) for task, phrases in kept.items() if phrases}


def _rows_left(project: Project) -> dict[str, list[Row]]:
    return {
        step.task.name: [row for split in _splits_left(step) for row in step.rows(split)]
        for step in project.steps
    }


def _splits_left(step: Step) -> list[str]:
    return [split for split in step.splits if step.prepared.rows_file(split).exists()]
