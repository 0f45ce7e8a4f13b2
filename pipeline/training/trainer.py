"""The one training loop, which every method runs on."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import publishing, remove
from logitbank.pipeline.runtime.device import seed_for
from logitbank.pipeline.runtime.onednn import use_onednn
from logitbank.pipeline.runtime.progress import progress
from logitbank.pipeline.runtime.tensor_files import save_tensors
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.checkpoint import METHOD_STATE, WEIGHTS, Checkpoint
from logitbank.pipeline.students.loading import load_student, new_student
from logitbank.pipeline.training import resuming
from logitbank.pipeline.training.dataset import StepDataset
from logitbank.pipeline.training.method import Method
from logitbank.pipeline.training.run import Run

# The random generator belongs to the process, and a Dask worker may have several threads.
_one_at_a_time = threading.Lock()


def train(run: Run, out: Path, unfinished: Path, trained: Checkpoint | None = None) -> None:
    """Write the run's checkpoint to `out`. With `trained`, take its weights and run no epoch."""
    with _one_at_a_time, repeatable():
        _seed(run, "start")
        student = load_student(trained) if trained else _starting_student(run)
        use_onednn(student)
        dataset = StepDataset(run, student)
        state = load_file(run.parent.file(METHOD_STATE), str(dataset.device)) if run.parent else {}
        method = run.method(dataset, state)
        losses = trained.about["losses"] if trained else _fit(student, method, unfinished)
        _seed(run, "finish")
        method.finish(student.eval())
    with publishing(out) as draft:
        draft.mkdir()
        save_tensors(student.state_dict(), draft / WEIGHTS)
        save_tensors(
            {name: value.contiguous() for name, value in method.state.items()}, draft / METHOD_STATE
        )
        about = {
            "run": run.key,
            "start": trained.run if trained else None,
            "method": run.method.name,
            "seed": run.seed,
            "step": run.step,
            "student": run.student.model_dump(),
            "answers": student.answers,
            "features": run.encoder,
            "held_images": method.held_images(),
            "losses": losses,
        }
        Checkpoint.describe(draft, about)
    remove(unfinished)


def _starting_student(run: Run) -> Student:
    answers = sorted({row.answer for row in run.rows})
    if run.parent is None:
        return new_student(run.student, run.encoder["shape"], answers)
    student = load_student(run.parent)
    student.grow(answers)
    return student


def _fit(student: Student, method: Method, unfinished: Path) -> list[float]:
    """Train to the last epoch, which is the one kept. Returns each epoch's mean loss."""
    dataset = method.dataset
    run, settings = dataset.run, dataset.run.train
    optimiser = torch.optim.Adam(student.parameters(), settings.rate, fused=True)
    losses = resuming.restore(unfinished, student, optimiser, method.state)
    title = f"step {run.step}, {run.method.name}, seed {run.seed}"
    student.train()
    with progress(title, settings.epochs - len(losses), "epochs") as done:
        for epoch in range(len(losses), settings.epochs):
            # Seeded by the epoch, so a resumed run draws what an unbroken one would.
            _seed(run, epoch)
            if settings.schedule == "cosine":
                share = (1 + math.cos(math.pi * epoch / settings.epochs)) / 2
                optimiser.param_groups[0]["lr"] = settings.rate * share
            losses.append(one_epoch(student, method, optimiser))
            if not math.isfinite(losses[-1]):
                raise LogitbankError(f"The loss is not finite at {title}. Lower the rate.")
            resuming.save(
                unfinished, student, optimiser, method.state, losses, method.held_images()
            )
            done(1)
    return losses


def one_epoch(student: Student, method: Method, optimiser: torch.optim.Optimizer) -> float:
    total = torch.zeros((), device=method.dataset.device)
    for batch in method.dataset.shuffled():
        loss = method.loss(student, batch)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        total += loss.detach() * len(batch.labels)
    return total.item() / len(method.dataset.rows)


def _seed(run: Run, purpose: int | str) -> None:
    # The method is left out, so that methods are compared on the same draws.
    seed_for(run.seed, run.step, purpose)


@contextmanager
def repeatable() -> Iterator[None]:
    """One thread, because sums depend on how they are divided. Runs go side by side instead."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    threads, strict = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(strict or torch.cuda.is_available())
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(strict)
