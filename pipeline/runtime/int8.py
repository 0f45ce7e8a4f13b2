"""Layers that multiply in 8-bit integers. They are not exact, and never the default."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.runtime.gpu import has_usable_gpu

# cuBLAS multiplies no fewer rows, and only widths that divide by 8.
FEWEST_ROWS = 32


class Int8Linear(nn.Linear):
    scales: Tensor

    def forward(self, inputs: Tensor) -> Tensor:
        rounded, scales = _rounded(inputs.flatten(0, -2))
        if len(rounded) < FEWEST_ROWS:
            rounded = pad(rounded, (0, 0, 0, FEWEST_ROWS - len(rounded)))
        result = (torch._int_mm(rounded, self.weight.T)[: len(scales)] * scales).mul_(self.scales)
        result = result if self.bias is None else result.add_(self.bias)
        return result.unflatten(0, inputs.shape[:-1])


def use_int8(model: Any) -> None:
    """The head stays as it is, because the scores are read from it."""
    head = model.get_output_embeddings()
    for layer in model.modules():
        if type(layer) is nn.Linear and layer is not head:
            if layer.in_features % 8 or layer.out_features % 8:
                continue
            rounded, scales = _rounded(layer.weight.detach())
            layer.weight = nn.Parameter(rounded, requires_grad=False)
            layer.register_buffer("scales", scales.T)
            layer.__class__ = Int8Linear


def has_quick_int8() -> bool:
    """Without these instructions, PyTorch multiplies integers in a plain loop."""
    has_kernel = has_usable_gpu() or torch.cpu.get_capabilities().get("avx512_vnni", False)
    # The operator is private, and may be withdrawn.
    return has_kernel and hasattr(torch, "_int_mm")


def require_int8() -> None:
    if not has_quick_int8():
        raise LogitbankError(
            "int8 would be many times slower than float32 here, as it needs a GPU or a processor "
            "with AVX-512 VNNI. Use float32. Scores that were made in int8 elsewhere still serve."
        )


def _rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row has a scale of its own, so that a score does not depend on the rest of its batch."""
    scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
    return (rows / scales).round_().to(torch.int8), scales
