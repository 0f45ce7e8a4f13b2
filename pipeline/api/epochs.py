"""Telling the user's callback of each epoch, as for TensorBoard or DVCLive."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from logitbank.cache.bank import Bank
from logitbank.pipeline.runtime.process import borrowed_process
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.training.run import Run


@dataclass(frozen=True)
class Epoch:
    """How one epoch of a student's training went."""

    method: str
    step: int
    epoch: int  # from 1
    loss: float  # the mean over the epoch's rows
    terms: dict[str, float]  # of the loss, by name
    validation_accuracy: float | None  # the mean over the tasks so far, if it is measured


def finished_with_callback(run: Run, bank: Bank, callback: Callable[[Epoch], object]) -> Checkpoint:
    """The run's student. The callback gets each epoch once, in order, also those of a past call."""
    told = 0

    def tell(losses: Sequence[float], curves: Mapping[str, Any]) -> None:
        nonlocal told
        for n in range(told, len(losses)):
            terms = {name: values[n] for name, values in curves.get("terms", {}).items()}
            accuracy = curves["validation"][n] if "validation" in curves else None
            # Whatever it sets in PyTorch is put back, so that it cannot move the student.
            with borrowed_process():
                callback(Epoch(run.method.name, run.step, n + 1, losses[n], terms, accuracy))
        told = len(losses)

    checkpoint = replace(run, after_epoch=tell).finished(bank)
    tell(checkpoint.about["losses"], checkpoint.about.get("curves", {}))
    return checkpoint
