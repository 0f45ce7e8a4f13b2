"""The distillation loss of LMT++, equation 1."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from logitbank.pipeline.settings import DistillSettings


def distillation_loss(student: Tensor, teacher: Tensor, settings: DistillSettings) -> Tensor:
    """Each row's soft cross-entropy. The factor δ² keeps the gradient's size as δ moves."""
    delta = settings.temperature
    loss = cross_entropy(student / delta, (teacher / delta).softmax(dim=1), reduction="none")
    return loss * delta**2 if settings.scale_by_temperature else loss
