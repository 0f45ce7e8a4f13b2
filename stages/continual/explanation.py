"""What a run's teachers, and the student that they taught, make of one row."""

import logging
from collections.abc import Iterator

import numpy as np
import pandas as pd
from PIL.Image import Image

from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.matrix import reader
from logitbank.pipeline.data.images.stills import load_image
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.methods import LmtPlusPlus, Method
from logitbank.pipeline.report.figures import TeacherLogits, logits_table
from logitbank.pipeline.students.attention import Look
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.factory import attention_of, load_student, logits_of
from logitbank.pipeline.training.run import Run
from logitbank.pipeline.training.targets import Targets
from logitbank.stages.continual.held_out import names_of, teacher_answers
from logitbank.stages.continual.runs import builder_of, weighted_run
from logitbank.stages.continual.step import Step
from logitbank.stages.continual.teachers import teachers_of, transfer_teachers_of

log = logging.getLogger(__name__)


def explained(
    row: Row, step: Step, name: str | None, seed: int | None, source: Step | None = None
) -> tuple[pd.DataFrame, Image]:
    """For the method `name` and a seed: a table of each teacher's and the student's logits.

    With it comes the row's image, which shows where the student looked if it can say. A held-out
    row may be of the task of an earlier step, `source`.
    """
    project, source = step.project, source or step
    if not name and LmtPlusPlus.name in project.params.methods:
        name = LmtPlusPlus.name
    method, seed = project.chosen_run(name, seed)
    checkpoint, features = step.checkpoint(method.name, seed), Features(source.features(row.split))
    checkpoint.require_encoder(features)
    if row.split == "train":
        run = weighted_run(step, builder_of(step), method, seed)
        if checkpoint.run != run.key:
            raise LogitbankError(
                f"{checkpoint.folder} was trained otherwise. Run `dvc repro` first."
            )
        teachers, temperature = [*_as_taught(row, step, run)], run.distill.temperature
    else:
        # No teacher has a weight on such a row, so there is no mix to soften.
        teachers, temperature = [*_past_students(row, step, method, seed, features)], 1.0
        teachers += _as_cached(row, source)
    student, picture = load_student(checkpoint), load_image(row)
    if (attention := attention_of(student, [row], features)) is not None:
        picture = Look.of(attention[0], picture).picture(row.box)
    return logits_table(teachers, _asked(student, row, features), temperature), picture


def _as_taught(row: Row, step: Step, run: Run) -> Iterator[TeacherLogits]:
    """The run's teachers on a training row. A transfer teacher's weight is on other rows."""
    names = [f"student of step {n}" for n in run.method.past_steps(step.number)]
    names += names_of(teachers_of(step)) if run.method.uses_vlm else []
    place = list(run.rows).index(row)
    for name, (weights, targets) in zip(names, run.teachers, strict=False):
        yield TeacherLogits(name, float(weights[place]), _line(targets, place))
    transfer = transfer_teachers_of(step) if run.transfer and run.transfer.teachers else []
    for name, teacher in zip(names_of(transfer), transfer, strict=True):
        read = teacher.for_report()
        yield TeacherLogits(name, None, _line(read.targets, read.rows.index(row)))


def _past_students(
    row: Row, step: Step, method: type[Method], seed: int, features: Features
) -> Iterator[TeacherLogits]:
    for n in method.past_steps(step.number):
        student = load_student(step.so_far[n - 1].checkpoint(method.name, seed))
        yield TeacherLogits(f"student of step {n}", None, _asked(student, row, features))


def _as_cached(row: Row, source: Step) -> Iterator[TeacherLogits]:
    for teacher in teacher_answers(source, [row]):
        if teacher.gap:
            log.warning("%s", teacher.gap)
        else:
            logits = pd.Series(teacher.logits[row.key], list(teacher.answers), float)
            yield TeacherLogits(teacher.name, None, logits)


def _line(targets: Targets, place: int) -> "pd.Series[float]":
    return pd.Series(reader(targets.logits)[np.array([place])][0], list(targets.answers), float)


def _asked(student: Student, row: Row, features: Features) -> "pd.Series[float]":
    return pd.Series(logits_of(student, [row], features)[0], student.answers, float)
