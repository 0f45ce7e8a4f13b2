"""The keys that a project itself knows of a task that is to be retired, and those that stay."""

from collections.abc import Iterator, Sequence

from logitbank.cache.bank import Bank
from logitbank.cache.store import Store
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.task import scan_task
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.stages.continual.freezing import last_frozen
from logitbank.stages.continual.rollback import prepared_image_sets
from logitbank.stages.continual.step import Step, steps_of
from logitbank.stages.project.by_hand import image_sets
from logitbank.stages.project.dvc_cache import DvcCache
from logitbank.stages.project.provenance import Provenance
from logitbank.stages.project.usage import models_in


def known_keys(step: Step, splits: Sequence[str], cache: DvcCache) -> Iterator[str]:
    """The keys of the rows that stages made up, and of these splits' images in DVC's cache."""
    if step.prepared.rows_file("train").exists():
        transfer = step.transfer_features.parent.glob("transfer*.zarr")
        for path in (*step.past_stores.glob("*/*/rehearsal.zarr"), *transfer):
            yield from Store(path).keys
    for output in cache.outputs:
        if cache.is_of(output, step.task.name, splits):
            yield from output.images


def rows_in_folder(step: Step, splits: Sequence[str], provenance: Provenance) -> list[Row]:
    """The rows of a retired task's splits, if its folder has not been deleted or reused."""
    task = scan_task(step.task_folder)
    known = {*provenance.image_sets.get(step.task.name, ()), *prepared_image_sets(step)}
    if known.isdisjoint(image_sets(task.rows)):
        return []
    return [row for row in task.rows if row.split in splits] + task.unlabelled


def buffered_images(step: Step, cache: DvcCache, banks: Sequence[Bank]) -> Iterator[str]:
    """Of the step's replay buffers. Release 0.1.0 left some, and nothing that led to them."""
    for output in cache.outputs:
        if cache.is_of(output, step.task.name, ["buffers"]):
            yield from output.images
    for bank in banks:
        if len(bank.register.projects()) == 1:
            for student in models_in(Checkpoint, bank.kept("runs")):
                if student.about["step"] == step.number:
                    yield from student.trained_images


def rows_left(step: Step, splits: Sequence[str]) -> Iterator[list[Row]]:
    """Each task's rows that stay when these splits of this step's task have gone.

    A step that can still run goes by its task, as its outputs may be another task's.
    """
    for other in steps_of(step.project):
        if other.number > last_frozen(step):
            yield other.project.scanned(other.task).with_unlabelled
        else:
            going = splits if other.number == step.number else ()
            yield other.rows_with_unlabelled([s for s in other.splits if s not in going])
