"""A tuned model as a step's teacher: what it must not have been tuned on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.vlm.adapter import Adapter
from logitbank.stages.continual.step import Step


def require_fair(adapter: Adapter, step: Step, known: Mapping[int, Sequence[Row]]) -> None:
    """`known` has the rows of the steps that can still run. The others' are those left in work/."""
    rows = {
        other.number: known.get(other.number) or [r for s in other.splits for r in other.rows(s)]
        for other in step.project.steps
    }
    so_far = [row for n in range(1, step.number + 1) for row in rows[n] if row.split == "train"]
    for other in step.project.steps:
        own, name = rows[other.number], other.task.name
        tested = [row for row in own if row.split == "test"]
        # Retired training rows may have shared these images, and can no longer say so.
        shared = [replace(row, question="") for row in tested if other.task.retired]
        adapter.require_unseen(tested, so_far + shared, f"test rows of {name}")
        if other.number > step.number:
            adapter.require_unseen(own, so_far, f"rows of the later task {name}")
    held_out = validation_rows(adapter, step, rows[step.number])
    adapter.require_unseen(held_out, so_far, f"validation rows of {step.task.name}")


def validation_rows(adapter: Adapter | None, step: Step, rows: Sequence[Row]) -> list[Row]:
    """Where to take the teacher's accuracy, if it would look too good on the training rows."""
    if not (adapter and adapter.tuned_on(row for row in rows if row.split == "train")):
        return []
    if held_out := [row for row in rows if row.split == "val"]:
        return held_out
    raise LogitbankError(
        f"{adapter.folder} was tuned on {step.task.name}, so its accuracy must be taken on "
        "validation rows, and that task has none. Mark some as `val`, and tune it again."
    )
