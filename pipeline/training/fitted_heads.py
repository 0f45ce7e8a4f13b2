"""Making a fitted teacher ready: its states are cached, and its heads trained as students are."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from logitbank.cache.bank import Bank
from logitbank.cache.features import QUESTION_LABELS, Features, QuestionCells
from logitbank.cache.files import scratch_in
from logitbank.cache.keys import digest
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.fill import fill
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.publish import cache_features
from logitbank.pipeline.settings import POOLING, DistillSettings
from logitbank.pipeline.teachers.fitted import FittedSpec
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


def state_passes(spec: FittedSpec, rows: Sequence[Row]) -> list[TeacherPass]:
    """What the frozen model must give for these rows."""
    passes = [TeacherPass.of_images(spec.images, rows)]
    if spec.prompts:
        distinct = list({row.key: row for row in rows}.values())
        passes.append(TeacherPass(spec.prompts, distinct, QUESTION_LABELS, unit="prompts"))
    return passes


def head_runs(spec: FittedSpec) -> list[Run]:
    """One for each head. They have their keys, but lack the states to be trained on."""
    states = {"fingerprint": digest(spec.images.recipe)}
    prompts = {"text": {"fingerprint": digest(spec.prompts.recipe)}} if spec.prompts else {}
    return [
        Run(
            method=HeadTraining,
            options=HeadTraining.Options(),
            seed=seed,
            step=0,
            rows=[row for row in spec.rows if spec.folds[row.key] != fold],
            features=[],
            encoder=states | prompts,
            student=POOLING,
            word_order=spec.word_order,
            training=spec.training,
            distill=DistillSettings(),
        )
        for seed, fold in enumerate(spec.left_out)
    ]


@contextmanager
def ready(
    spec: FittedSpec, rows: Sequence[Row], bank: Bank, workers: Workers
) -> Iterator[FittedSpec]:
    """The teacher, able to score these rows. Only what the bank lacks is computed."""
    bank.require_writable()
    with scratch_in(bank.root, "states") as scratch:
        runs = head_runs(spec)
        if untrained := [run for run in runs if not run.kept(bank.run(run.key))]:
            states = _states(spec, spec.rows, scratch / "train.h5", bank, workers)

            trainable = [
                replace(run, features=[states.path], encoder=states.description)
                for run in untrained
            ]
            train_all(trainable, bank, workers)
        states = _states(spec, rows, scratch / "asked.h5", bank, workers)
        yield replace(spec, heads=[run.finished(bank) for run in runs], states=states.path)


def _states(
    spec: FittedSpec, rows: Sequence[Row], out: Path, bank: Bank, workers: Workers
) -> Features:
    prompts = None
    if spec.prompts:
        wanted = state_passes(spec, rows)[1]
        cells, _ = fill(wanted, bank, workers)
        prompts = QuestionCells(cells, spec.prompts.description, wanted.fingerprint)
    cache_features(spec.images, rows, out, bank, workers, prompts)
    return Features(out)
