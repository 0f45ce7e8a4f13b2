"""The tables that set the teachers beside their students."""

import math
from collections.abc import Iterator

from logitbank.pipeline.report.results import Results
from logitbank.pipeline.report.table import Cell, Spread, Table

NOT_TIMED = "not timed"


def teachers_and_students(results: Results) -> Table:
    """Empty where no frozen teacher has taught."""
    tasks, rows = results.tasks_at(results.last_step), list[list[Cell]]()
    tests = results.teacher_tests.sort_values("role", kind="stable")
    for (role, name), own in tests.groupby(["role", "name"], sort=False):
        accuracies = own.groupby("task").accuracy.mean().reindex(tasks)
        cost = _milliseconds(own.seconds_a_row.astype(float).mean(skipna=False))
        rows.append([str(name), str(role), *accuracies, accuracies.mean(skipna=False), cost])
    final = results.summary[results.summary.step == results.last_step]
    for method in results.compared if len(results.teacher) else ():
        own = final[final.method == method]
        by_task = [Spread.of(own.accuracy[own.task == task]) for task in tasks]
        mean = Spread.of(own.groupby("seed").accuracy.mean())
        rows.append([method, "student", *by_task, mean, _milliseconds(results.costs.get(method))])
    header = ["model", "role", *tasks, "mean", "ms a question"]
    note = " ".join(_caption(results))
    return Table("teachers-and-students", "Teachers and students on test rows", note, header, rows)


def rare_answers(results: Results) -> Table:
    rows: list[list[Cell]] = [
        [task, own["rows"], own["rare_answer_rows"]] for task, own in results.rare_answers.items()
    ]
    note = (
        "An analytic head leaves out each answer that goes with fewer than `min_images` images. "
        "It is fitted on every row, and the networks alone give those answers."
    )
    header = ["task", "training rows", "with an answer left out"]
    return Table("rare-answers", "What the analytic heads leave out", note, header, rows)


def _milliseconds(seconds: float | None) -> Cell:
    return NOT_TIMED if seconds is None or math.isnan(seconds) else f"{1000 * seconds:.1f}"


def _caption(results: Results) -> Iterator[str]:
    yield (
        "A teacher is scored on each task that it taught, and a student after the last step. "
        "The time is for the test rows, on whichever machine scored them, with the encoders and "
        "without loading any model. An image's questions share its time."
    )
    if "teacher" in set(results.teacher_tests.role):
        yield "Those under `teacher` give their own best answer, whatever `distill` says."
    if results.has_untested_teacher:
        yield "To have `teacher` scored on test rows, set `teacher.tested` to true."
    for method, controls in results.controls.items():
        if controls and not set(controls) & set(results.methods):
            yield f"To measure what {method} gains from it, add {controls[0]} to `methods`."
