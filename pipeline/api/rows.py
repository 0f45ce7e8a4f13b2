"""Rows to work on."""

from pathlib import Path

from logitbank.pipeline.data import task as tasks
from logitbank.pipeline.data.leaks import require_no_leaks


def read_task(folder: Path | str) -> tasks.Task:
    """A task whose rows and images are sound, and whose splits do not overlap unless declared."""
    task = tasks.read_task(folder)
    require_no_leaks([task])
    return task
