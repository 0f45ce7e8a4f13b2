"""Gathering the held-out rows on which a step's student is wrong, from its evaluation."""

import math
import shlex
from collections.abc import Sequence
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import read_versioned
from logitbank.pipeline.data.rows import Row, answer_name
from logitbank.pipeline.data.scores import scores_on
from logitbank.pipeline.report.results import SYNTHETIC
from logitbank.pipeline.report.review import Mistake, Review, TaskReview
from logitbank.stages.continual.held_out import teacher_answers
from logitbank.stages.continual.step import FORMAT_VERSION, Step

SPLIT_WORDS = {"test": "test", "val": "validation"}


def reviewed(step: Step, split: str, name: str | None, seed: int | None) -> Review:
    """The mistakes of one run's student, on each task so far that is not retired."""
    chosen, seed = step.project.chosen_run(name, seed)
    method, params = chosen.name, step.project.params
    records, tasks, notes = _scores_by_task(step, split, method, seed), [], []
    for task in step.so_far:
        name = task.task.name
        if task.task.retired:
            notes.append(f"{name} is retired, so its frames are not shown.")
        elif not (rows := task.rows(split)):
            notes.append(f"{name} has no {SPLIT_WORDS[split]} rows.")
        # A frozen step cannot have changed, but an earlier release may have marked it otherwise.
        elif not (step.frozen or _is_of(records.get(task.number, {}), rows)):
            raise LogitbankError(f"{name} has changed since it was evaluated. Run `dvc repro`.")
        else:
            run = f"--step {step.number} --method {shlex.quote(method)} --seed {seed}"
            explain = f"logitbank explain {run} --task {shlex.quote(name)} --split {split}"
            tasks.append(_task_review(task, rows, records[task.number], explain))
    if not tasks:
        raise LogitbankError(f"There is nothing to review. {' '.join(notes)}")
    student = f"{method}, seed {seed}, after step {step.number}"
    return Review(student, SPLIT_WORDS[split], tasks, [SYNTHETIC, *notes] if params.demo else notes)


def _scores_by_task(step: Step, split: str, method: str, seed: int) -> dict[int, dict[str, Any]]:
    file, run = step.evaluation_file, {"method": method, "seed": seed}
    evaluation = read_versioned(file, FORMAT_VERSION) if file.exists() else {}
    scores, students = (
        [record for record in evaluation.get(part, ()) if run.items() <= record.items()]
        for part in ("scores", "students")
    )
    # Earlier releases did not record which student was evaluated.
    keys = {student["run"] for student in students if student.get("run")}
    if not scores or keys - {step.checkpoint(method, seed).run}:
        raise LogitbankError(
            f"The student of {method}, seed {seed}, is not yet evaluated at step {step.number}. "
            "Run `dvc repro`."
        )
    return {record["task"]: record for record in scores if record["split"] == split}


def _is_of(record: dict[str, Any], rows: Sequence[Row]) -> bool:
    """Whether the predictions, which name no row, still score on these rows as was recorded."""
    if len(predictions := record.get("predictions", ())) != len(rows):
        return False
    return all(
        math.isclose(now, record[name]) for name, now in scores_on(rows, predictions).items()
    )


def _task_review(
    task: Step, rows: Sequence[Row], record: dict[str, Any], explain: str
) -> TaskReview:
    predictions = list(map(answer_name, record["predictions"]))
    wrong = [n for n, guess in enumerate(predictions) if rows[n].truth_for(guess) != guess]
    teachers = teacher_answers(task, [rows[n] for n in wrong]) if wrong else []
    mistakes = [
        Mistake(
            rows[n],
            predictions[n],
            probability=record["probabilities"][n] if "probabilities" in record else None,
            abstained="abstained" in record and record["abstained"][n],
            teachers={teacher.name: teacher.best(rows[n]) for teacher in teachers},
            command=f"{explain} --row {n + 1}",
        )
        for n in wrong
    ]
    notes = [teacher.gap for teacher in teachers if teacher.gap]
    if wrong and not teachers:
        notes.append("No teacher is cached for this task.")
    return TaskReview(task.task.name, rows, mistakes, notes)
