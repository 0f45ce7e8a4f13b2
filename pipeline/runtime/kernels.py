"""Faster matrix products: by oneDNN in float32, in bfloat16, and in 8-bit integers."""

import math
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.runtime.device import has_usable_gpu
from logitbank.pipeline.runtime.process import keep_freed_memory

# PyTorch may withdraw these, as they are private. Its stock products then run in their place.
OPERATORS = ("_linear_pointwise", "_reorder_linear_weight")
# oneDNN lays a weight out for inputs of about this many rows. Others still work.
USUAL_ROWS = 256
# What the kernel can apply to its result, by the name of transformers' class for it.
ACTIVATIONS = {
    "GELUActivation": ("gelu", "none"),
    "GELUTanh": ("gelu", "tanh"),
    "NewGELUActivation": ("gelu", "tanh"),
    "SiLUActivation": ("swish", ""),
}
NO_ACTIVATION = ("none", "")
# Feed-forward blocks by their parts: the layer, the activation that takes its result, the rest.
BLOCKS = [
    ("fc1", "activation_fn", "fc2"),
    ("wi_0", "act", "wi_1", "wo", "dropout"),
    ("dense", "intermediate_act_fn"),
    ("gate_proj", "act_fn", "up_proj", "down_proj"),
]
# cuBLAS multiplies no fewer rows, and only widths that divide by 8.
FEWEST_ROWS = 32
# The neighbouring features that int8 rotates together. More would cost as much as the product.
ROTATED_TOGETHER = 64
NEEDS = {
    "mixed": "a processor with AVX-512 BF16, or a GPU that multiplies bfloat16",
    "int8": "a GPU or a processor with AVX-512 VNNI",
}
keeps_stock_layers = ContextVar("keeps_stock_layers", default=False)


@contextmanager
def with_stock_layers() -> Iterator[None]:
    """Load and run models without oneDNN or the engine, neither of which an export can trace."""
    token = keeps_stock_layers.set(True)
    try:
        yield
    finally:
        keeps_stock_layers.reset(token)


@cache
def has_onednn() -> bool:
    is_built_in = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
    return is_built_in and all(hasattr(torch.ops.mkldnn, name) for name in OPERATORS)


def suits_onednn(tensor: Tensor) -> bool:
    is_suited = tensor.is_cpu and tensor.dtype == torch.float32 and has_onednn()
    return is_suited and not keeps_stock_layers.get()


def product(
    inputs: Tensor, weight: Tensor, bias: Tensor | None = None, then: Sequence[str] = NO_ACTIVATION
) -> Tensor:
    """`inputs @ weight.T + bias`."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, then[0], [], then[1])


def quick_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` with a frozen weight, by oneDNN where that suits and no gradient is needed."""
    multiply = product if suits_onednn(inputs) and not inputs.requires_grad else linear
    return multiply(inputs, weight, bias)


def packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), USUAL_ROWS)


class PackedLinear(nn.Linear):
    """A frozen layer whose weight is laid out for the kernel once, and can no longer be read."""

    then = NO_ACTIVATION

    def forward(self, inputs: Tensor) -> Tensor:
        return product(inputs.to(self.weight.dtype), self.weight, self.bias, self.then).float()


class MixedLinear(nn.Linear):
    """A layer whose weight is in bfloat16, in a model that is otherwise in float32."""

    def forward(self, inputs: Tensor) -> Tensor:
        return mixed_product(inputs, self.weight, self.bias)


def mixed_product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` of the inputs in bfloat16, as float32. PyTorch's CPU kernel rounds its result."""
    rounded = inputs.to(torch.bfloat16).reshape(-1, inputs.shape[-1])
    if rounded.is_cuda:
        result = torch.mm(rounded, weight.T, out_dtype=torch.float32)
    else:
        result = linear(rounded, weight).float()
    return (result if bias is None else result + bias).view(*inputs.shape[:-1], -1)


class OneDnnLinear(nn.Linear):
    """A layer that gradients can pass through."""

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu"):
            return super().forward(inputs)
        return _Product.apply(inputs, self.weight, self.bias)


class SharedLinear(OneDnnLinear):
    """A layer whose weight an engine reads too. Rounding or packing it would make a third copy."""


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # In the backward pass it stands as the weight, and one with gaps gets a very slow kernel.
        inputs = inputs.contiguous()
        context.save_for_backward(inputs if context.needs_input_grad[1] else None, weight)
        return product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, *outputs: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), (gradient,) = context.saved_tensors, outputs
        of_inputs, of_weight, of_bias = context.needs_input_grad
        flat = gradient.flatten(0, -2)
        return (
            product(gradient, weight.T) if of_inputs else None,
            product(flat.T, inputs.flatten(0, -2).T) if of_weight else None,
            flat.sum(0) if of_bias else None,
        )


def use_onednn(model: nn.Module) -> None:
    """Switch the model's float32 layers over. It can still be trained."""
    keep_freed_memory()
    for layer in model.modules():
        if type(layer) is nn.Linear and suits_onednn(layer.weight):
            layer.__class__ = OneDnnLinear


def output_layer(model: Any) -> Any:
    """The layer that gives the logits. BLIP's answering model knows only its encoder's layers."""
    return getattr(model, "text_decoder", model).get_output_embeddings()


def pack_weights(model: Any) -> None:
    """Use oneDNN in a model that is only run. Scorers read its output layer, so that is spared."""
    use_onednn(model)
    spared = output_layer(model)
    for layer in model.modules():
        is_mixed = isinstance(layer, MixedLinear) and layer.weight.is_cpu and has_onednn()
        if (is_mixed or type(layer) is OneDnnLinear) and layer is not spared:
            layer.weight = nn.Parameter(packed(layer.weight), requires_grad=False)
            layer.__class__ = PackedLinear
    for block in model.modules():
        parts = dict(block.named_children())
        if isinstance(patches := parts.get("patch_embedding"), nn.Conv2d):
            # Or the tower's residual stays transposed, and every layer copies it.
            patches.weight.data = patches.weight.contiguous(memory_format=torch.channels_last)
        for name, activation, *_ in (names for names in BLOCKS if set(names) == parts.keys()):
            layer, fused = parts[name], ACTIVATIONS.get(type(parts[activation]).__name__)
            if fused and isinstance(layer, PackedLinear):
                layer.then = fused
                setattr(block, activation, nn.Identity())


class Int8Linear(nn.Linear):
    """A layer whose weight and inputs are rotated alike, and then rounded to 8 bits."""

    scales: Tensor

    def forward(self, inputs: Tensor) -> Tensor:
        rounded, scales = _rounded(inputs.flatten(0, -2))
        if len(rounded) < FEWEST_ROWS:
            rounded = pad(rounded, (0, 0, 0, FEWEST_ROWS - len(rounded)))
        result = (torch._int_mm(rounded, self.weight.T)[: len(scales)] * scales).mul_(self.scales)
        result = result if self.bias is None else result.add_(self.bias)
        return result.unflatten(0, inputs.shape[:-1])


def round_layers(model: Any, precision: str) -> None:
    """For `mixed` and `int8`, round the layers, except the one that the scores are read from."""
    spared = output_layer(model)
    for layer in model.modules():
        if type(layer) is not nn.Linear or layer is spared:
            continue
        if precision == "mixed":
            layer.weight = nn.Parameter(layer.weight.bfloat16(), requires_grad=False)
            layer.__class__ = MixedLinear
        elif precision == "int8" and not (layer.in_features % 8 or layer.out_features % 8):
            rounded, scales = _rounded(layer.weight.detach())
            layer.weight = nn.Parameter(rounded, requires_grad=False)
            layer.register_buffer("scales", scales.T)
            layer.__class__ = Int8Linear


def has_quick_bfloat16() -> bool:
    """Whether the best device multiplies bfloat16 itself. Emulated, it is slower than float32."""
    if has_usable_gpu():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def has_quick_int8() -> bool:
    """Whether there is a GPU or VNNI. Without, PyTorch multiplies integers in a plain loop."""
    has_kernel = has_usable_gpu() or torch.cpu.get_capabilities().get("avx512_vnni", False)
    # The operator is private, and may be withdrawn.
    return has_kernel and hasattr(torch, "_int_mm")


def is_quick(precision: str) -> bool:
    """Whether this machine has the instructions that make the precision worth its errors."""
    if precision == "mixed":
        return has_quick_bfloat16()
    return precision != "int8" or has_quick_int8()


def require_quick(precision: str) -> None:
    if not is_quick(precision):
        raise LogitbankError(
            f"{precision} would be many times slower than float32 here, as it needs "
            f"{NEEDS[precision]}. Use float32. What was banked in {precision} elsewhere still "
            "serves."
        )


def _rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rotated rows in int8, and a scale for each, so that no score depends on its batch.

    A few features are far larger than the rest, and would leave those almost no levels. The
    rotation spreads each over its neighbours, and changes no product of two rotated rows.
    """
    rotation = _hadamard(math.gcd(rows.shape[1], ROTATED_TOGETHER), rows.device)
    rows = quick_linear(rows.reshape(-1, len(rotation)), rotation, None).view(rows.shape)
    scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
    return rows.div_(scales).round_().to(torch.int8), scales


@cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1, device=device)
    while len(matrix) < size:
        matrix = torch.kron(matrix, matrix.new_tensor([[1, 1], [1, -1]]))
    return matrix / math.sqrt(size)
