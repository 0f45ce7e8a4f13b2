"""Making a fitted teacher ready: its states are cached, and its heads trained as students are."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from logitbank.cache.bank import Bank
from logitbank.cache.features import QUESTION_LABELS, Features, QuestionCells
from logitbank.cache.files import scratch_in
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.estimate import Estimate, Planner
from logitbank.pipeline.scoring.fill import fill
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.publish import cache_features
from logitbank.pipeline.settings import POOLING, DistillSettings
from logitbank.pipeline.teachers.base import TeacherSpec
from logitbank.pipeline.teachers.fitted import head_training
from logitbank.pipeline.training.method import Method
from logitbank.pipeline.training.run import Run, train_all

if TYPE_CHECKING:
    from logitbank.pipeline.students.base import Student


class HeadTraining(Method):
    """Plain training. It names its images, so that it goes when they are retired."""

    name = "fitted-head"

    def start(self, student: "Student") -> None:
        if not self.dataset.run.word_order:
            student.get_parameter("order.projection.weight").requires_grad_(False).zero_()

    def held_images(self) -> list[str]:
        return sorted({row.image_key for row in self.dataset.rows})


def state_passes(spec: TeacherSpec, rows: Sequence[Row]) -> list[TeacherPass]:
    """What the frozen model under the teacher's fitted heads, if any, must give for these rows."""
    if not (fitting := spec.fitting):
        return []
    passes = [TeacherPass.of_images(fitting.images, rows)]
    if fitting.prompts:
        distinct = list({row.key: row for row in rows}.values())
        passes.append(TeacherPass(fitting.prompts, distinct, QUESTION_LABELS, unit="prompts"))
    return passes


def head_runs(spec: TeacherSpec) -> list[Run]:
    """A run for each fitted head, if any. It has its key, but lacks the states to be trained on."""
    if not (fitting := spec.fitting):
        return []
    states = {"fingerprint": fitting.images.fingerprint}
    prompts = {"text": {"fingerprint": fitting.prompts.fingerprint}} if fitting.prompts else {}
    return [
        Run(
            method=HeadTraining,
            options=HeadTraining.Options(),
            seed=seed,
            step=0,
            rows=rows,
            features=[],
            encoder=states | prompts,
            student=POOLING,
            word_order=fitting.word_order,
            training=head_training(fitting.epochs),
            distill=DistillSettings(),
        )
        for seed, rows in enumerate(fitting.rows_by_head)
    ]


@contextmanager
def ready(
    spec: TeacherSpec, rows: Sequence[Row], bank: Bank, workers: Workers
) -> Iterator[TeacherSpec]:
    """The teacher, able to score these rows. Only what the bank lacks is computed."""
    if not (fitting := spec.fitting):
        yield spec
        return
    bank.require_writable()
    with scratch_in(bank.root, "states") as scratch:
        runs = head_runs(spec)
        if untrained := [run for run in runs if not run.kept(bank.run(run.key))]:
            states = _states(spec, fitting.rows, scratch / "train.h5", bank, workers)
            trainable = [
                replace(run, features=[states.path], encoder=states.description)
                for run in untrained
            ]
            train_all(trainable, bank, workers)
        states = _states(spec, rows, scratch / "asked.h5", bank, workers)
        yield fitting.finished([run.finished(bank).folder for run in runs], states.path)


def fitting_estimates(planner: Planner, stage: str, wanted: TeacherPass) -> Iterator[Estimate]:
    """For `plan`: a fitted teacher's states and heads. Its scoring is slight beside those."""
    spec = wanted.spec
    if not (fitting := spec.fitting):
        return
    is_banked = not wanted.banked(planner.bank).misses()
    for states in state_passes(spec, wanted.rows):
        whole = Estimate(stage, states.unit, len(states.rows), 0, 0.0)
        yield whole if is_banked else planner.teacher_pass(stage, states)
    runs = head_runs(spec)
    to_do = [run for run in runs if not (is_banked or run.kept(planner.bank.run(run.key)))]

    def seconds() -> float:
        from logitbank.pipeline.training.timing_probe import seconds_a_row

        student, training = runs[0].student, runs[0].training
        a_row = seconds_a_row(student, fitting.patches, training.batch_size, False)
        return a_row * training.epochs * sum(len(run.rows) for run in to_do)

    yield planner.estimate(stage, "heads", len(runs), len(to_do), seconds)


def _states(
    spec: TeacherSpec, rows: Sequence[Row], out: Path, bank: Bank, workers: Workers
) -> Features:
    """The frozen model's states for these rows, as the features file `out`."""
    of_images, *of_prompts = state_passes(spec, rows)
    prompts = None
    for wanted in of_prompts:
        cells, _ = fill(wanted, bank, workers)
        prompts = QuestionCells(cells, wanted.spec.description, wanted.fingerprint)
    cache_features(of_images.spec, rows, out, bank, workers, prompts)
    return Features(out)
