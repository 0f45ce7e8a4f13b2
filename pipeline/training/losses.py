"""The losses of LMT++, equations 1 and 2."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from logitbank.cache.matrix import Reader
from logitbank.cache.values import row_blocks
from logitbank.pipeline.runtime.device import fits, send
from logitbank.pipeline.settings import DistillSettings

HELD_BYTES = 2**25


def distillation_loss(student: Tensor, teacher: Tensor, settings: DistillSettings) -> Tensor:
    """Each row's soft cross-entropy. The factor δ² keeps the gradient's size as δ moves."""
    delta = settings.temperature
    loss = cross_entropy(student / delta, (teacher / delta).softmax(dim=1), reduction="none")
    return loss * delta**2 if settings.scale_by_temperature else loss


class MultiTeacherLoss:
    """Equation 2, at one cost however many teachers there are.

    A cross-entropy is a log-sum-exp of the student's logits, less their mean under the target.
    So the targets of all terms are added up, and the log-sum-exps are taken together. Targets
    that are too many to hold are added up for each batch, to the same bytes.
    """

    def __init__(
        self,
        labels: Tensor,
        answers: int,
        alpha: float,
        teachers: Sequence[tuple[Tensor, Tensor, Reader]],
        settings: DistillSettings,
    ) -> None:
        """A teacher has a weight for each row, the columns that it knows, and its logits."""
        self._labels, self._alpha, self._teachers = labels, alpha, teachers
        self._delta = delta = settings.temperature
        self._factor = delta**2 if settings.scale_by_temperature else 1
        self._unknown = torch.zeros(1 + len(teachers), answers, device=labels.device)
        self._unknown[1:] = -torch.inf
        self._scales = self._unknown.new_tensor([[1], *len(teachers) * [[1 / delta]]])
        weights = [self._unknown.new_full(labels.shape, alpha)]
        for n, (weight, columns, _) in enumerate(teachers, 1):
            self._unknown[n, columns] = 0
            weights.append(self._factor * weight)
        self._weights, self._held = torch.stack(weights, 1), None
        size = 4 * len(labels) * answers
        if size <= HELD_BYTES or (labels.device.type != "cpu" and fits(2 * size, labels.device)):
            every = torch.arange(len(labels), device=labels.device)
            parts = [self._targets(every[some]) for some in row_blocks(len(labels), answers)]
            self._held, self._teachers = torch.cat(parts), ()

    def __call__(self, logits: Tensor, rows: Tensor) -> Tensor:
        targets = self._targets(rows) if self._held is None else self._held[rows]
        totals = torch.addcmul(self._unknown, logits[:, None], self._scales).logsumexp(2)
        return ((self._weights[rows] * totals).sum(1) - (targets * logits).sum(1)).mean()

    def _targets(self, rows: Tensor) -> Tensor:
        targets = self._unknown.new_zeros(len(rows), self._unknown.shape[1])
        targets.scatter_(1, self._labels[rows, None], self._alpha)
        for weight, columns, logits in self._teachers:
            chances = (send(logits[rows.cpu().numpy()], rows.device) / self._delta).softmax(1)
            targets[:, columns] += self._factor / self._delta * weight[rows, None] * chances
        return targets
