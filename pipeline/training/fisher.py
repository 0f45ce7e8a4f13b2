"""The empirical Fisher information, from each row's gradient, and the EWC penalty that uses it."""

import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy, layer_norm

from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.questions import Question, TracedQuestion, question_features
from logitbank.pipeline.students.words import hashed_words
from logitbank.pipeline.training.dataset import Batch

# The most numbers that the rows' separate gradients may take up at once.
GRADIENT_VALUES = 2**24
# vmap cannot follow text, shapes or branches that depend on values, and some kernels. torch then
# raises the first of these, and code that takes a `TracedQuestion` for texts one of the others.
UNMAPPABLE = (RuntimeError, TypeError, ValueError, AssertionError, AttributeError, LookupError)
log = logging.getLogger(__name__)


def fisher(student: Student, batches: Iterable[Batch]) -> dict[str, Tensor]:
    """The mean over rows of each row's squared gradient, with true answers and no dropout.

    Squaring a batch's gradient instead would let signs cancel, and depend on the batch size.
    """
    totals = {name: torch.zeros_like(weight) for name, weight in student.named_parameters()}
    rows = 0
    with ExitStack() as undo:
        # Layer by layer, as a student may hold some in eval mode while it trains.
        for layer in student.modules():
            undo.callback(setattr, layer, "training", layer.training)
        student.eval()
        for batch in batches:
            for name, squares in (
                _plain_squares(student, batch)
                if student.has_plain_layers
                else squared_gradients(student, batch).items()
            ):
                totals[name] += squares
            rows += len(batch.labels)
    return {name: total / rows for name, total in totals.items()}


def old_part(tensor: Tensor, old: Tensor) -> Tensor:
    """A view of the rows of `tensor` that `old` has too, as the student's head may have grown."""
    return tensor[: len(old)] if old.ndim else tensor


def anchor(student: Student, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state that `penalty` reads: the weights as they are now, and how much each matters."""
    weights = {f"anchor.{name}": w.detach().clone() for name, w in student.named_parameters()}
    return weights | {f"fisher.{name}": value for name, value in values.items()}


def penalty(student: Student, state: Mapping[str, Tensor]) -> Tensor | int:
    """Σ F (θ − θ*)². Head rows added since the anchor are free."""
    return sum(
        (state[f"fisher.{name}"] * (old_part(weight, old) - old).square()).sum()
        for name, weight in student.named_parameters()
        if (old := state.get(f"anchor.{name}")) is not None
    )


def squared_gradients(student: Student, batch: Batch) -> dict[str, Tensor]:
    """Each trained weight's squared gradient, summed over the rows, of any student in eval mode."""
    with _without_cudnn():
        try:
            return mapped_squares(student, batch)
        except UNMAPPABLE as reason:
            log.debug("Taking each row's gradient by itself, as vmap cannot: %s", reason)
        # If the fault was the student's, this raises it again.
        return _looped_squares(student, batch)


def mapped_squares(student: Student, batch: Batch) -> dict[str, Tensor]:
    """`squared_gradients` by vmap, for many rows at once."""

    def loss(weights: Mapping[str, Tensor], *row: Tensor) -> Tensor:
        patches, hashed, features, label = row
        given = patches[None], TracedQuestion(hashed[None], features[None])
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


def _looped_squares(student: Student, batch: Batch) -> dict[str, Tensor]:
    """`squared_gradients` by one backward pass for each row."""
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
    """Turn cuDNN off, as its recurrent layers have no backward pass in eval mode."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


def _plain_squares(student: Student, batch: Batch) -> Iterator[tuple[str, Tensor]]:
    """`squared_gradients` in one backward pass, for a student that `has_plain_layers`.

    Rows do not interact, so the gradient at a layer's output holds every row's share apart.
    """
    names: dict[Tensor, str] = {weight: name for name, weight in student.named_parameters()}
    calls, logits = _traced(student, batch)
    loss = cross_entropy(logits, batch.labels, reduction="sum")
    gradients = torch.autograd.grad(loss, [output for _, _, output in calls])
    for (layer, given, _), gradient in zip(calls, gradients, strict=True):
        for weight, squares in _squares(layer, given.detach(), gradient, len(logits)):
            yield names[weight], squares


def _traced(
    student: Student, batch: Batch
) -> tuple[list[tuple[nn.Module, Tensor, Tensor]], Tensor]:
    """The input and output of each layer that has weights, and the logits."""
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []
    with ExitStack() as undo:
        for layer in student.modules():
            if list(layer.parameters(recurse=False)):
                hook = layer.register_forward_hook(
                    lambda m, given, out: calls.append((m, given[0], out))
                )
                undo.enter_context(hook)
        return calls, student(batch.patches, batch.questions)


def _squares(
    layer: nn.Module, given: Tensor, gradient: Tensor, rows: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each of the layer's weights, with the sum over rows of its squared gradient."""
    gradient = gradient.reshape(rows, -1, gradient.shape[-1])
    if isinstance(layer, nn.Linear):
        given = given.reshape(rows, -1, given.shape[-1])
        at_once = max(1, GRADIENT_VALUES // layer.weight.numel())
        for gradients, inputs in zip(gradient.split(at_once), given.split(at_once), strict=True):
            yield layer.weight, (gradients.mT @ inputs).square().sum(0)
    elif isinstance(layer, nn.LayerNorm):
        normed = layer_norm(given, layer.normalized_shape, eps=layer.eps).reshape_as(gradient)
        yield layer.weight, (gradient * normed).sum(1).square().sum(0)
    elif isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        yield (
            layer.weight,
            _embedding_squares(layer, given.reshape(*gradient.shape[:2], -1), gradient),
        )
    else:
        raise TypeError(f"no per-row gradient is written for {type(layer).__name__}")
    if (bias := getattr(layer, "bias", None)) is not None:
        yield bias, gradient.sum(1).square().sum(0)


def _embedding_squares(
    layer: nn.Embedding | nn.EmbeddingBag, ids: Tensor, gradient: Tensor
) -> Tensor:
    padding = -1 if layer.padding_idx is None else layer.padding_idx
    row, token, _ = used = (ids != padding).nonzero(as_tuple=True)
    # A row that uses an entry twice adds both gradients before it squares them.
    pairs, pair_of = (row * layer.num_embeddings + ids[used]).unique(return_inverse=True)
    summed = gradient.new_zeros(len(pairs), layer.embedding_dim).index_add(
        0, pair_of, gradient[row, token]
    )
    return torch.zeros_like(layer.weight).index_add(
        0, pairs % layer.num_embeddings, summed.square()
    )
