"""Training a student by any method, and recording its loss and accuracy after each epoch."""

import math
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any, NotRequired, TypedDict

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from logitbank.cache.features import Features
from logitbank.cache.keys import question_key
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row, as_stored
from logitbank.pipeline.data.scores import scores_on
from logitbank.pipeline.runtime.device import seed_for, uses_gpu, within_memory
from logitbank.pipeline.runtime.tensors import save_tensors
from logitbank.pipeline.settings import TrainSettings
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.checkpoint import (
    HELD_QUESTIONS,
    METHOD_STATE,
    Checkpoint,
    ExpertRecord,
)
from logitbank.pipeline.students.factory import (
    load_student,
    logits_of,
    save_student,
    speed_up,
    student_for,
)
from logitbank.pipeline.students.own import OwnStudent
from logitbank.pipeline.students.questions import question_features
from logitbank.pipeline.training.adam import Adam
from logitbank.pipeline.training.dataset import StepDataset
from logitbank.pipeline.training.inputs import RunInputs
from logitbank.pipeline.training.loop import SCHEDULES, Loop
from logitbank.pipeline.training.method import Method
from logitbank.pipeline.training.targets import Targets

# How many of the first task's images a new student is adapted to.
SAMPLE_IMAGES = 256
# The steps in which a top reaches its rate. The gradients of an untrained head would damage it.
TOP_WARM_UP = 60
# The names of the curves' tensors in an unfinished run. The first three are prefixes.
TERM, BEST, BEST_STATE, ACCURACY = "term.", "best.", "best-state.", "accuracy"
# The random generator belongs to the process, and a Dask worker may have several threads.
_one_at_a_time = threading.RLock()


class CurveRecord(TypedDict):
    """The values after each epoch, as a checkpoint records them."""

    terms: dict[str, list[float]]  # of the loss, by name
    validation: NotRequired[list[float]]  # the mean accuracy over the tasks so far
    kept_epoch: NotRequired[int]  # counted from 1, if the best epoch is kept


class Outcome(TypedDict):
    """What training adds to a checkpoint's description."""

    answers: list[str]
    held_images: list[str]
    losses: list[float]  # of each epoch
    experts: NotRequired[list[ExpertRecord]]
    curves: NotRequired[CurveRecord]
    notes: NotRequired[dict[str, int]]


@within_memory(
    "Use a smaller student, `train.batch_size` or `features.grid`, or fewer `tuned_blocks`. "
    'To train on the CPU, set CUDA_VISIBLE_DEVICES="".'
)
def train_student(
    method_class: type[Method],
    run: RunInputs,
    out: Path,
    unfinished: Path,
    start: Checkpoint | None = None,
    epoch_logits: Sequence[list[Values]] = (),
) -> Outcome:
    """Write the tensors into `out`. With `start`, take its weights and run no epoch.

    The method's validation curve is then made from the start's `epoch_logits`, if there are any.
    """
    has_own_code = isinstance(run.student, OwnStudent) or bool(method_class.source)
    with _one_at_a_time, repeatable(has_own_code):
        # The method is in no seed, so that methods are compared on the same draws.
        seed_for(run.seed, run.step, "start")
        student = load_student(start) if start else _starting_student(run)
        speed_up(student)
        dataset = StepDataset(run, student)
        if not (start or run.parent):
            images = sorted({row.image_key for row in run.rows})[:SAMPLE_IMAGES]
            student.adapt_to_frames(dataset.patches(images))
        student.adapt_to_rows(run.rows)
        state = load_file(run.parent.file(METHOD_STATE), str(dataset.device)) if run.parent else {}
        method = method_class(dataset, state)
        method.start(student)
        if start:
            losses, curves = start.about["losses"], start.about.get("curves")
            if epoch_logits:
                seed_for(run.seed, run.step, "finish")
                scores = (method.scores_from_logits(student, logits) for logits in epoch_logits)
                accuracies = [_accuracy(run, student, of_epoch) for of_epoch in scores]
                curves = start.about["curves"] | {"validation": accuracies}
        else:
            losses, curves = _fit(student, method, unfinished)
        seed_for(run.seed, run.step, "finish")
        method.finish(student.eval())
    experts = save_student(student, out)
    save_tensors(method.state, out / METHOD_STATE)
    if dataset.question_features and (held := dataset.questions(method.held_questions())):
        features = zip(map(question_key, held), question_features(held), strict=True)
        save_tensors(dict(features), out / HELD_QUESTIONS)
    outcome = Outcome(answers=student.answers, held_images=method.held_images(), losses=losses)
    if experts:
        outcome["experts"] = experts
    if curves:
        outcome["curves"] = curves
    if notes := method.notes():
        outcome["notes"] = notes
    return outcome


def student_targets(
    student: Checkpoint, rows: Sequence[Row], features: Features, answers: Sequence[str]
) -> Targets:
    """A student's logits for these answers, with the same bytes at any number of threads."""
    with _one_at_a_time, repeatable(isinstance(student.settings, OwnStudent)):
        logits = logits_of(load_student(student), rows, features)
    columns = [student.answers.index(answer) for answer in as_stored(answers, student.answers)]
    return Targets(answers, logits[:, columns])


def optimiser_for(student: Student, settings: TrainSettings) -> Adam:
    """Adam, or AdamW if there is a weight decay."""
    decay, top = settings.weight_decay, dict.fromkeys(student.encoder_top.parameters())
    own = [weight for weight in student.parameters() if weight not in top]
    groups: list[dict[str, Any]] = [{"params": own}]
    if decay:
        # Biases and norms take no decay, and neither does a pretrained top.
        groups = [
            {"params": [weight for weight in own if weight.ndim > 1], "weight_decay": decay},
            {"params": [weight for weight in own if weight.ndim <= 1]},
        ]
    if top:
        groups.append({"params": [*top], "factor": settings.top_factor, "warm_up": TOP_WARM_UP})
    return Adam(groups)


@contextmanager
def repeatable(has_own_code: bool = False) -> Iterator[None]:
    """Make torch give the same bytes each time.

    It gets one thread, as a sum depends on how it is divided. Runs go side by side instead.
    The user's own code may need what a GPU cannot repeat, such as the gradient of adaptive
    pooling, and then gets PyTorch's warning in place of its error.
    """
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    threads, strict = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.set_num_threads(1)
    # The switch is left alone on a CPU, as it imports PyTorch's compiler.
    if switches := uses_gpu() and not strict:
        torch.use_deterministic_algorithms(True, warn_only=has_own_code)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        if switches:
            torch.use_deterministic_algorithms(False, warn_only=warn_only)


def _starting_student(run: RunInputs) -> Student:
    """A new student, or the parent with this task's answers added to its head."""
    if run.parent:
        student = load_student(run.parent)
        student.grow(run.answers)
        return student
    student = student_for(run.student, run.encoder, run.answers)
    if run.pretrained:
        student.encoder_top.load_state_dict(run.pretrained.top_weights())
    return student


def _fit(student: Student, method: Method, unfinished: Path) -> tuple[list[float], CurveRecord]:
    """Run the epochs. Returns each one's loss, and the other curves."""
    dataset, run = method.dataset, method.dataset.run
    curves = _Curves(method, student)
    loop = Loop(
        title=_title(run, method),
        model=student.train(),
        optimiser=optimiser_for(student, run.training),
        settings=run.training,
        schedule=SCHEDULES[run.training.schedule],
        epoch_seed=(run.seed, run.step),
        order=dataset.epoch_order,
        unfinished=unfinished,
        trained_images=method.held_images,
        state=method.state,
        curves=curves.state,
        after_step=lambda epoch, size: curves.add(epoch, size, dataset.terms),
        after_epoch=curves.end_epoch,
    )
    norms = [part for part in student.modules() if isinstance(part, _BatchNorm) and part.training]

    def losses(rows: Tensor) -> list[Tensor]:
        # An epoch may end with one row, which is too few for a batch's statistics.
        for norm in norms:
            norm.train(len(rows) > 1)
        dataset.terms.clear()
        batch = dataset.batch(rows)
        return [method.loss(student, batch) + dataset.box_loss(student, batch)]

    return loop.run(len(run.rows), losses), curves.finish()


def _title(run: RunInputs, method: Method) -> str:
    """What is being trained. Plain training serves every method at step 1, and teachers' heads."""
    task = run.rows[0].folder.name
    if not run.step:
        return f"Fitting the teacher's head {run.seed + 1} to {task}"
    by = "" if type(method) is Method else f" by {method.name}"
    return f"Learning {task}{by}, seed {run.seed}"


class _Curves:
    """Sums each term of the loss, scores each epoch, and keeps the best one if asked to."""

    def __init__(self, method: Method, student: Student) -> None:
        self._method, self._run, self._student = method, method.dataset.run, student
        # Saved with a run's progress. A term has the sum over each epoch's rows.
        self.state: dict[str, Tensor] = {}

    def add(self, epoch: int, rows: int, terms: dict[str, Tensor]) -> None:
        for name, value in terms.items():
            if TERM + name not in self.state:
                self.state[TERM + name] = value.new_zeros(self._run.training.epochs)
            self.state[TERM + name][epoch].add_(value, alpha=rows)

    def end_epoch(self, losses: list[float]) -> None:
        if self._run.validation:
            self._validate(epoch=len(losses) - 1)
        if self._run.after_epoch:
            # This puts back the number of threads, which a user's callback may have set.
            with repeatable():
                self._run.after_epoch(losses, self._record())

    def _validate(self, epoch: int) -> None:
        unknown = torch.full([self._run.training.epochs], math.nan, dtype=torch.float64)
        accuracies = self.state.setdefault(ACCURACY, unknown)
        accuracies[epoch] = self._accuracy()
        if self._run.training.keep == "best" and self._best_epoch() == epoch:
            self._keep(BEST, self._student.state_dict())
            # Its `finish` may make the answers from its state, as from a running mean of weights.
            if not self._method.answers_plainly():
                self._keep(BEST_STATE, self._method.state)

    def finish(self) -> CurveRecord:
        """Give the student the weights of the epoch that is kept, and return the curves."""
        record = self._record()
        if best := self._named(BEST):
            self._student.load_state_dict(best)
            self._method.state.update(self._named(BEST_STATE))
            record["kept_epoch"] = self._best_epoch() + 1
        return record

    def _record(self) -> CurveRecord:
        rows, sums = len(self._run.rows), self._named(TERM)
        record = CurveRecord(terms={name: (total / rows).tolist() for name, total in sums.items()})
        if ACCURACY in self.state:
            record["validation"] = self.state[ACCURACY].tolist()
        return record

    def _keep(self, prefix: str, tensors: dict[str, Tensor]) -> None:
        self.state |= {prefix + name: values.detach().clone() for name, values in tensors.items()}

    def _named(self, prefix: str) -> dict[str, Tensor]:
        names = sorted(name for name in self.state if name.startswith(prefix))
        return {name.removeprefix(prefix): self.state[name] for name in names}

    def _best_epoch(self) -> int:
        """The epoch with the best validation accuracy. In a tie, it is the latest."""
        accuracies = self.state[ACCURACY].nan_to_num(-1).tolist()
        return max(range(len(accuracies)), key=lambda epoch: (accuracies[epoch], epoch))

    def _accuracy(self) -> float:
        """The mean validation accuracy over the tasks. Training goes on as it would without it."""
        student, run = self._student, self._run
        modes = {module: module.training for module in student.modules()}
        with torch.random.fork_rng(devices=[]):
            seed_for(run.seed, run.step, "finish")
            scores = self._method.validation_scores(student.eval())
        for module, mode in modes.items():
            module.training = mode
        if run.epoch_scores is not None:
            run.epoch_scores.append(scores)
        return _accuracy(run, student, scores)


def _accuracy(run: RunInputs, student: Student, scores: Sequence[Values]) -> float:
    return fmean(
        scores_on(task.rows, [student.answers[n] for n in values.argmax(1)])["accuracy"]
        for task, values in zip(run.validation, scores, strict=True)
    )
