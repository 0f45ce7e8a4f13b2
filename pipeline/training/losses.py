"""The losses of LMT++, equations 1 and 2."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from logitbank.pipeline.settings import DistillSettings


def distillation_loss(student: Tensor, teacher: Tensor, settings: DistillSettings) -> Tensor:
    """Each row's soft cross-entropy. The factor δ² keeps the gradient's size as δ moves."""
    delta = settings.temperature
    loss = cross_entropy(student / delta, (teacher / delta).softmax(dim=1), reduction="none")
    return loss * delta**2 if settings.scale_by_temperature else loss


class MultiTeacherLoss:
    """Equation 2, at one cost however many teachers there are.

    A cross-entropy is a log-sum-exp of the student's logits, less their mean under the target.
    So the targets of all terms are added up beforehand, and the log-sum-exps are taken together.
    """

    def __init__(
        self,
        labels: Tensor,
        answers: int,
        alpha: float,
        teachers: Sequence[tuple[Tensor, Tensor, Tensor]],
        settings: DistillSettings,
    ) -> None:
        """A teacher has a weight for each row, the columns that it knows, and its logits."""
        delta = settings.temperature
        factor = delta**2 if settings.scale_by_temperature else 1
        self._targets = alpha * one_hot(labels, answers).float()
        self._unknown = self._targets.new_zeros(1 + len(teachers), answers)
        self._unknown[1:] = -torch.inf
        self._scales = self._targets.new_tensor([[1], *len(teachers) * [[1 / delta]]])
        weights = [self._targets.new_full(labels.shape, alpha)]
        for n, (weight, columns, logits) in enumerate(teachers, 1):
            self._targets[:, columns] += (
                factor / delta * weight[:, None] * (logits / delta).softmax(1)
            )
            self._unknown[n, columns] = 0
            weights.append(factor * weight)
        self._weights = torch.stack(weights, 1)

    def __call__(self, logits: Tensor, rows: Tensor) -> Tensor:
        totals = torch.addcmul(self._unknown, logits[:, None], self._scales).logsumexp(2)
        by_row = (self._weights[rows] * totals).sum(1) - (self._targets[rows] * logits).sum(1)
        return by_row.mean()
