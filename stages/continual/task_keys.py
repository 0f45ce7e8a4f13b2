"""The keys that a project itself knows of a task that is to be retired, and those that stay."""

from collections.abc import Iterator, Sequence

from logitbank.cache.bank import Bank
from logitbank.cache.store import Store
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.stages.continual.freezing import last_frozen
from logitbank.stages.continual.step import Step, steps_of
from logitbank.stages.project.dvc_cache import DvcCache
from logitbank.stages.project.usage import models_in


def known_keys(step: Step, splits: Sequence[str], cache: DvcCache) -> Iterator[str]:
    """Of these splits' rows, images and questions, from work/ and from DVC's cache."""
    for split in splits:
        if step.prepared.rows_file(split).exists():
            yield from (key for row in step.rows_with_unlabelled([split]) for key in row.bank_keys)
    if step.prepared.rows_file("train").exists():
        transfer = step.transfer_features.parent.glob("transfer*.zarr")
        for path in (*step.past_stores.glob("*/*/rehearsal.zarr"), *transfer):
            yield from Store(path).keys
    for output in cache.outputs:
        if cache.is_of(output, step.task.name, splits):
            yield from output.images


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


def live_keys(step: Step, splits: Sequence[str]) -> Iterator[str]:
    """A step that can still run goes by its task, as its outputs may be another task's."""
    for other in steps_of(step.project):
        if other.number > last_frozen(step):
            rows = other.project.scanned(other.task).with_unlabelled
        else:
            going = splits if other.number == step.number else ()
            rows = other.rows_with_unlabelled([s for s in other.splits if s not in going])
        yield from (key for row in rows for key in row.bank_keys)
