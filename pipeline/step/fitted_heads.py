"""Making a fitted teacher ready: its states are cached, and its heads trained as students are."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from logitbank.cache.bank import Bank
from logitbank.cache.features import QUESTION_LABELS, Features, QuestionCells
from logitbank.cache.files import scratch_in
from logitbank.pipeline.data.rows import Row, by_frame
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.estimate import Estimate, Planner, Trial
from logitbank.pipeline.scoring.fill import fill
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.publish import cache_features
from logitbank.pipeline.settings import POOLING, DistillSettings
from logitbank.pipeline.step.teacher_trial import TeacherTrial, banked_rows
from logitbank.pipeline.teachers.base import TeacherSpec
from logitbank.pipeline.teachers.encoders import EncoderSpec
from logitbank.pipeline.teachers.fitted import head_training
from logitbank.pipeline.training.method import Method
from logitbank.pipeline.training.run import Run, train_all

if TYPE_CHECKING:
    from logitbank.pipeline.students.base import Student

# For `plan`, heads are fitted on this many frames: a whole number of any encoder's batches.
TRIAL_FRAMES = 128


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
    images = fitting.images
    tuned = images if isinstance(images, EncoderSpec) and images.top else None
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
            by_frame=fitting.by_frame,
            box_weight=fitting.box_weight,
            pretrained=tuned,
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


def fitting_estimates(planner: Planner, stage: str, trial: TeacherTrial) -> Iterator[Estimate]:
    """For `plan`: a fitted teacher's states and heads. Its scoring is slight beside those."""
    wanted, spec, sample = trial.wanted, trial.wanted.spec, trial.first_rows(TRIAL_FRAMES)
    if not (fitting := spec.fitting):
        return
    is_banked = not wanted.banked(planner.bank).misses()
    for states in state_passes(spec, wanted.rows):
        whole = Estimate(stage, states.unit, len(states.rows), 0, 0.0)
        yield whole if is_banked else planner.teacher_pass(stage, states, sample)
    trials = trial.results(planner.bank)
    if planner.scores and not trials:
        trials = _fitted_on_sample(trial, sample, planner.bank)
    runs = head_runs(spec)
    to_do = [run for run in runs if not (is_banked or run.kept(planner.bank.run(run.key)))]

    def cost() -> tuple[float, int]:
        from logitbank.pipeline.training.timing_probe import training_cost

        run, top = runs[0], runs[0].pretrained.top if runs[0].pretrained else None
        one = training_cost(run.student, run.rows, run.training, fitting.patches, top, run.by_frame)
        return one.seconds_a_row * sum(run.row_passes for run in to_do), one.bytes * len(to_do)

    yield replace(planner.training(stage, "heads", len(runs), len(to_do), cost), trials=trials)


def _fitted_on_sample(trial: TeacherTrial, sample: Sequence[Row], bank: Bank) -> list[Trial]:
    """The trial of heads that are fitted on just those rows of the sample whose states are banked.

    Heads on all the rows will be better, so these cannot show that the teacher is below the floor.
    """
    for states in state_passes(trial.wanted.spec, sample):
        sample = banked_rows(states.on(sample), bank)
    if len(by_frame(sample)) < 2:
        return []
    spec = trial.wanted.spec.fitted_on(sample)
    answers = [label for label in trial.wanted.labels if label in (spec.answers or ())]
    wanted = TeacherPass(spec, sample, answers)
    if wanted.banked(bank).misses():
        with ready(spec, sample, bank, Workers()) as able:
            fill(replace(wanted, spec=able), bank)
    results = replace(trial, wanted=wanted).results(bank)
    if wanted.fingerprint == trial.wanted.fingerprint:
        return results
    return [
        replace(
            result,
            reading=f"{result.reading}, with heads and floor from those rows alone",
            verdict="above" if result.verdict == "above" else "unclear",
        )
        for result in results
    ]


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
