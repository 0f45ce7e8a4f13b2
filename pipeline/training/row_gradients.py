"""Each row's squared gradient, for a student with any layers."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy

from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.questions import Question, TracedQuestion, question_features
from logitbank.pipeline.students.words import hashed_words
from logitbank.pipeline.training.dataset import Batch

# How many numbers the gradients of the rows that are mapped at once may have.
GRADIENT_VALUES = 2**24


def squared_gradients(student: Student, batch: Batch) -> dict[str, Tensor]:
    """Their sum over the rows, for each weight that trains. The student must be in eval mode."""
    with _without_cudnn():
        try:
            return mapped_squares(student, batch)
        except Exception:
            # vmap cannot follow text, shapes or branches that depend on values, and some kernels.
            # A fault of the student's own is raised again below.
            pass
        return looped_squares(student, batch)


def mapped_squares(student: Student, batch: Batch) -> dict[str, Tensor]:
    def loss(weights: Mapping[str, Tensor], *row: Tensor) -> Tensor:
        patches, hashed, features, label = row
        given = patches[None], TracedQuestion(hashed, features)
        return cross_entropy(functional_call(student, dict(weights), given), label[None])

    weights = {name: weight.detach() for name, weight in _trained(student).items()}
    questions, rows = batch.questions, len(batch.labels)
    is_encoded = isinstance(questions[0], Question)
    features = question_features(questions) if is_encoded else batch.patches.new_zeros(rows, 0)
    inputs = batch.patches, hashed_words(questions, batch.patches.device), features, batch.labels
    at_once = max(1, GRADIENT_VALUES // sum(weight.numel() for weight in weights.values()))
    totals = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        for some in zip(*(tensor.split(at_once) for tensor in inputs), strict=True):
            for name, gradients in vmap(grad(loss), (None, 0, 0, 0, 0))(weights, *some).items():
                totals[name] += gradients.square().sum(0)
    return totals


def looped_squares(student: Student, batch: Batch) -> dict[str, Tensor]:
    weights = _trained(student)
    totals = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    for patches, question, label in zip(batch.patches, batch.questions, batch.labels, strict=True):
        loss = cross_entropy(student(patches[None], [question]), label[None])
        gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        for total, gradient in zip(totals.values(), gradients, strict=True):
            total += gradient.square()
    return totals


def _trained(student: Student) -> dict[str, Tensor]:
    return {name: weight for name, weight in student.named_parameters() if weight.requires_grad}


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """Its recurrent layers have no backward pass in eval mode."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before
