"""Training a student by any method."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from logitbank.cache.features import Features
from logitbank.cache.keys import question_key
from logitbank.pipeline.data.rows import Row, as_stored
from logitbank.pipeline.runtime.device import seed_for
from logitbank.pipeline.runtime.tensors import save_tensors
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.checkpoint import HELD_QUESTIONS, METHOD_STATE, WEIGHTS, Checkpoint
from logitbank.pipeline.students.factory import load_student, logits_of, speed_up, student_for
from logitbank.pipeline.students.questions import question_features
from logitbank.pipeline.training.curves import Curves
from logitbank.pipeline.training.dataset import StepDataset
from logitbank.pipeline.training.inputs import RunInputs
from logitbank.pipeline.training.loop import SCHEDULES, Loop
from logitbank.pipeline.training.method import Method
from logitbank.pipeline.training.targets import Targets

SAMPLE_IMAGES = 256
# The random generator belongs to the process, and a Dask worker may have several threads.
_one_at_a_time = threading.Lock()


def train_student(
    method_class: type[Method],
    run: RunInputs,
    out: Path,
    unfinished: Path,
    start: Checkpoint | None = None,
) -> dict[str, Any]:
    """Write the tensors into `out`. With `start`, take its weights and run no epoch."""
    with _one_at_a_time, repeatable():
        # The method is in no seed, so that methods are compared on the same draws.
        seed_for(run.seed, run.step, "start")
        student = load_student(start) if start else _starting_student(run)
        speed_up(student)
        dataset = StepDataset(run, student)
        if not (start or run.parent):
            images = sorted({row.image_key for row in run.rows})[:SAMPLE_IMAGES]
            student.adapt_to(dataset.patches(images))
        student.adapt_to_rows(run.rows)
        state = load_file(run.parent.file(METHOD_STATE), str(dataset.device)) if run.parent else {}
        method = method_class(dataset, state)
        method.start(student)
        course = _course_of(start) if start else _fit(student, method, unfinished)
        seed_for(run.seed, run.step, "finish")
        method.finish(student.eval())
    save_tensors(student.state_dict(), out / WEIGHTS)
    save_tensors(method.state, out / METHOD_STATE)
    if dataset.question_features and (held := dataset.questions(method.held_questions())):
        features = zip(map(question_key, held), question_features(held), strict=True)
        save_tensors(dict(features), out / HELD_QUESTIONS)
    about = {"answers": student.answers, "held_images": method.held_images(), **course}
    return about | {"notes": notes} if (notes := method.notes()) else about


def student_targets(
    student: Checkpoint, rows: Sequence[Row], features: Features, answers: Sequence[str]
) -> Targets:
    """A student's logits for these answers, with the same bytes at any number of threads."""
    with _one_at_a_time, repeatable():
        logits = logits_of(load_student(student), rows, features)
    columns = [student.answers.index(answer) for answer in as_stored(answers, student.answers)]
    return Targets(answers, logits[:, columns])


def _starting_student(run: RunInputs) -> Student:
    answers = sorted({row.answer for row in run.rows})
    if run.parent is None:
        return student_for(run.student, run.encoder, answers)
    student = load_student(run.parent)
    student.grow(answers)
    return student


def optimiser_for(student: Student, weight_decay: float = 0.0) -> torch.optim.Optimizer:
    if not weight_decay:
        return torch.optim.Adam(student.parameters(), fused=True)
    # Biases and norms take no decay.
    groups = [
        {"params": [p for p in student.parameters() if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in student.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, fused=True)


def _course_of(start: Checkpoint) -> dict[str, Any]:
    return {name: start.about[name] for name in ("losses", "curves") if name in start.about}


def _fit(student: Student, method: Method, unfinished: Path) -> dict[str, Any]:
    """Returns each epoch's loss, and the other curves."""
    dataset, run = method.dataset, method.dataset.run
    curves = Curves(method, student)
    loop = Loop(
        title=f"{f'step {run.step}, ' if run.step else ''}{method.name}, seed {run.seed}",
        model=student.train(),
        optimiser=optimiser_for(student, run.training.weight_decay),
        settings=run.training,
        schedule=SCHEDULES[run.training.schedule],
        epoch_seed=(run.seed, run.step),
        unfinished=unfinished,
        trained_images=method.held_images,
        state=method.state,
        curves=curves.state,
        after_step=lambda epoch, size: curves.add(epoch, size, dataset.terms),
        after_epoch=curves.end_epoch,
    )
    norms = [one for one in student.modules() if isinstance(one, _BatchNorm) and one.training]

    def losses(rows: Tensor) -> list[Tensor]:
        # An epoch may end with one row, which has no statistics of its own to be normalised by.
        for norm in norms:
            norm.train(len(rows) > 1)
        dataset.terms.clear()
        return [method.loss(student, dataset.batch(rows))]

    return {"losses": loop.run(len(run.rows), losses), "curves": curves.finish()}


@contextmanager
def repeatable() -> Iterator[None]:
    """One thread, because sums depend on how they are divided. Runs go side by side instead."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    threads, strict = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(strict or torch.cuda.is_available(), warn_only=warn_only)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(strict, warn_only=warn_only)
