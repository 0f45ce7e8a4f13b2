"""A tuned model as a step's teacher: what it must not have been tuned on."""

from dataclasses import replace

from logitbank.pipeline.vlm.adapter import Adapter
from logitbank.stages.continual.step import Step, steps_of


def require_fair(adapter: Adapter, step: Step) -> None:
    steps = [other.foreseen for other in steps_of(step.project)]
    rows = {other.number: other.rows_with_unlabelled(other.splits) for other in steps}
    so_far = [row for n in range(1, step.number + 1) for row in rows[n] if row.split == "train"]
    for other in steps:
        own, name = rows[other.number], other.task.name
        tested = [row for row in own if row.split == "test"]
        # Retired training rows may have shared these images, and can no longer say so.
        shared = [replace(row, question="") for row in tested if other.task.retired]
        adapter.require_unseen(tested, so_far + shared, f"test rows of {name}")
        if other.number > step.number:
            adapter.require_unseen(own, so_far, f"rows of the later task {name}")
    if adapter.tuned_on(step.rows("train")):
        adapter.require_unseen(step.rows("val"), so_far, f"validation rows of {step.task.name}")
