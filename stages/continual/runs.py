"""Handing a step's files and settings to the run builder."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from logitbank.cache.artifact import ENCODER_FOLDER, TEXT_ENCODER_FOLDER
from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import view_files
from logitbank.pipeline.methods import Method
from logitbank.pipeline.step.builder import EncodedRows, Learner, RunBuilder
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.training.inputs import Validation
from logitbank.pipeline.training.run import Run
from logitbank.stages.continual.step import Step
from logitbank.stages.continual.teachers import teachers_of, transfer_teachers_of


def builder_of(step: Step) -> RunBuilder:
    params = step.project.params
    return RunBuilder(
        rows=step.rows("train"),
        features_file=step.features("train"),
        answer_counts=step.answer_counts(),
        student=step.project.student,
        training=params.training_of(step.task),
        distill=params.distill,
        has_task_rate=bool(step.task.rate),
        views=params.features.views,
        validation=list(validation_of(step).values()) if params.train.validates else (),
        encoder=lambda: step.project.encoders().images,
        frozen_teachers=lambda: [teacher.stores() for teacher in teachers_of(step)],
        old_tasks=lambda: [(old.rows("train"), old.features("train")) for old in step.earlier],
        unlabelled=lambda: (step.unlabelled(), step.unlabelled_features),
        transfer_rows=partial(_transfer_rows, step),
        transfer_teachers=lambda: [teacher.stores() for teacher in transfer_teachers_of(step)],
    )


def validation_of(step: Step) -> dict[int, Validation]:
    """By its number, the validation rows of each step so far that has any."""
    return {
        validated.number: Validation(rows, validated.features("val").resolve())
        for validated in step.validated
        if (rows := validated.rows("val"))
    }


def learner_of(step: Step, method: type[Method], seed: int) -> Learner:
    return Learner(
        method,
        step.project.options[method.name],
        seed,
        students=[earlier.model(method.name, seed) for earlier in step.earlier],
        stores=step.past_stores / method.name / f"seed-{seed}",
    )


def weighted_run(step: Step, builder: RunBuilder, method: type[Method], seed: int) -> Run:
    """The run with the weights that the stage `weights` wrote."""
    learner, weights = learner_of(step, method, seed), step.weights(method.name, seed)
    seal = weights.pop("seal", None)
    # Without DVC, that stage may have been skipped since a teacher or a setting changed. Only
    # then are the weights worked out again, to see whether the change has moved them.
    if seal != builder.seal(learner, weights) and weights != builder.weights(learner):
        raise LogitbankError(
            f"{step.weights_file} is out of date. Run `logitbank weights --step {step.number}`."
        )
    return builder.run(learner, weights)


def kept_bytes(step: Step, method: type[Method]) -> int | None:
    """The size of the files that the method needs to go on after this step, or None if any is gone.

    They are its student and state, the past students that would teach, and any old rows with their
    features. It is the largest over the seeds. The frozen encoders, which all share, are left out.
    """
    following, views = step.number + 1, step.project.params.features.views
    needed = {step.number, *method.past_steps(following), *method.rehearsal_steps(following)}
    old_rows: list[Path] = []
    for old in step.so_far if method.reads_old_rows else ():
        features = old.features("train")
        old_rows += [old.prepared.rows_file("train"), features, *view_files(features, views)]

    def tensors(seed: int) -> list[Path]:
        """By checksum, as a file that several students have alike need be kept only once."""
        students = [Checkpoint(step.so_far[n - 1].model(method.name, seed)) for n in needed]
        files = {
            checksum: student.folder / name
            for student in students
            for name, checksum in student.files.items()
            if Path(name).parts[0] not in (ENCODER_FOLDER, TEXT_ENCODER_FOLDER)
        }
        return [*files.values(), *(file for one in students for file in one.expert_files())]

    with suppress(LogitbankError, FileNotFoundError):
        of_seeds = ([*tensors(seed), *old_rows] for seed in step.project.params.seeds)
        return max(sum(file.stat().st_size for file in files) for files in of_seeds)
    return None


def teachers_outputs(step: Step) -> list[Path]:
    return [step.vlm_store.parent, step.past_stores] if step.number > 1 else []


def _transfer_rows(step: Step) -> EncodedRows:
    rows, features = step.transfer_rows, step.transfer_features
    if rows and not features.exists():
        raise LogitbankError(
            f"{features} is missing. Run `logitbank cache-transfer --step {step.number}`."
        )
    return rows, features
