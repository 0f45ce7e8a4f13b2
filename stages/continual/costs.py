"""What a question costs each student, by the times that the bank has recorded."""

from contextlib import suppress
from statistics import fmean

from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.pipeline.scoring.encoders import Encoders
from logitbank.pipeline.scoring.filling import fill
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.teachers.past_student import StudentSpec
from logitbank.pipeline.training.frozen_teachers import seconds_spent
from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.continual.step import Step, steps_of


def student_costs(project: ContinualProject, methods: list[str]) -> dict[str, float]:
    """Seconds a test row, as the mean over the tasks. A student that cannot be timed is absent."""
    steps, costs = steps_of(project), {}
    tested = [step for step in steps if "test" in step.splits and step.rows("test")]
    for method in methods if tested else ():
        # As in a clone that has pulled only the results, or with a bank that is read-only.
        with suppress(LogitbankError):
            times = [_seconds_a_row(steps[-1], method, step) for step in tested]
            if None not in times:
                costs[method] = fmean(filter(None, times))
    return costs


def _seconds_a_row(last: Step, method: str, tested: Step) -> float | None:
    bank, rows = last.project.bank, tested.rows("test")
    student = last.checkpoint(method, last.project.params.seeds[0])
    if not (encoders := Encoders.saved_with(student, bank)).images:
        return None
    spec = StudentSpec.on(student, Features(tested.features("test")))
    answering = TeacherPass(spec, rows, student.answers)
    fill(answering, bank)
    spent = seconds_spent([answering, *encoders.passes(rows)], bank)
    return spent / len(rows) if spent else None
