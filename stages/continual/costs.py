"""What a question costs each student: its encoders' recorded time, and its network's."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from statistics import fmean

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.files import read_sealed, write_sealed
from logitbank.cache.keys import digest
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.scoring.encoders import Encoders
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.training.frozen_teachers import seconds_spent
from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.continual.step import steps_of

TIMED_ROWS, ROUNDS, MEMO_VERSION = 256, 3, 1
Tested = Sequence[tuple[Sequence[Row], Features]]


def student_costs(project: ContinualProject, methods: list[str]) -> dict[str, float]:
    """Seconds a test row, as the mean over the tasks. A student that cannot be timed is absent."""
    steps, bank, costs = steps_of(project), project.bank, {}
    tested = {step: rows for step in steps if "test" in step.splits and (rows := step.rows("test"))}
    for method in methods if tested else ():
        # As in a clone that has pulled only the results.
        with suppress(LogitbankError):
            student = steps[-1].checkpoint(method, project.params.seeds[0])
            encoding = [_encoders_seconds(student, rows, bank) for rows in tested.values()]
            if all(encoding):
                tasks = [(rows, Features(step.features("test"))) for step, rows in tested.items()]
                costs[method] = fmean(encoding) + _network_seconds(student, tasks, bank)
    return costs


def _encoders_seconds(student: Checkpoint, rows: Sequence[Row], bank: Bank) -> float:
    """For one row, or 0 if the bank has no record of it."""
    encoders = Encoders.saved_with(student, bank)
    spent = seconds_spent(encoders.passes(rows), bank) if encoders.images else None
    return (spent or 0) / len(rows)


def _network_seconds(student: Checkpoint, tasks: Tested, bank: Bank) -> float:
    """For one row. The bank remembers it, so that a report which is written again is the same."""
    memo = bank.memo(student.folder, "seconds")
    timed = digest([student.recipe, [[row.key for row in rows] for rows, _ in tasks]])
    with suppress(LogitbankError):
        if (known := read_sealed(memo, MEMO_VERSION))["of"] == timed:
            return float(known["seconds"])
    measured = _measure(student, tasks)
    if bank.writable:
        write_sealed(memo, {"of": timed, "seconds": measured}, MEMO_VERSION)
    return measured


def _measure(checkpoint: Checkpoint, tasks: Tested) -> float:
    """The quickest of a few rounds, because the first also imports code and prepares kernels."""
    from logitbank.pipeline.runtime.device import seconds
    from logitbank.pipeline.students.loading import load_student, logits_of, speed_up

    student, times = speed_up(load_student(checkpoint)), []
    for rows, features in tasks:
        some = rows[:TIMED_ROWS]
        answer = partial(logits_of, student, some, features)
        times.append(min(seconds(answer) for _ in range(ROUNDS)) / len(some))
    return fmean(times)
