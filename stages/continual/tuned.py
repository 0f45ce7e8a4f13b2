"""A tuned model as a step's teacher: what it must not have been tuned on."""

from dataclasses import replace

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.vlm.adapter import Adapter
from logitbank.stages.continual.step import Step, steps_of


def require_fair(adapter: Adapter, step: Step) -> None:
    steps = [other.foreseen for other in steps_of(step.project)]
    rows = {other.number: [r for s in other.splits for r in other.rows(s)] for other in steps}
    so_far = [row for n in range(1, step.number + 1) for row in rows[n] if row.split == "train"]
    for other in steps:
        own, name = rows[other.number], other.task.name
        tested = [row for row in own if row.split == "test"]
        # Retired training rows may have shared these images, and can no longer say so.
        shared = [replace(row, question="") for row in tested if other.task.retired]
        adapter.require_unseen(tested, so_far + shared, f"test rows of {name}")
        if other.number > step.number:
            adapter.require_unseen(own, so_far, f"rows of the later task {name}")
    held_out = validation_rows(adapter, step.foreseen)
    adapter.require_unseen(held_out, so_far, f"validation rows of {step.task.name}")


def validation_rows(adapter: Adapter | None, step: Step) -> list[Row]:
    """Where to take the teacher's accuracy, if it would look too good on the training rows."""
    if not (adapter and adapter.tuned_on(step.rows("train"))):
        return []
    if held_out := step.rows("val"):
        return held_out
    raise LogitbankError(
        f"{adapter.folder} was tuned on {step.task.name}, so its accuracy must be taken on "
        "validation rows, and that task has none. Mark some as `val`, and tune it again."
    )
