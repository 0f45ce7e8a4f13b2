"""The distillation loss of LMT++, equation 1."""

from torch import Tensor
from torch.nn.functional import cross_entropy


def distillation_loss(student: Tensor, teacher: Tensor, temperature: float, scaled: bool) -> Tensor:
    """Soft cross-entropy. `scaled` multiplies by δ², which keeps the gradient's size as δ moves."""
    loss = cross_entropy(student / temperature, (teacher / temperature).softmax(dim=1))
    return loss * temperature**2 if scaled else loss
