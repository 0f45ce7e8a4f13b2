"""An encoder's *top*: its last blocks, which a student takes over and trains.

The blocks below, the *trunk*, stay frozen, and their states are what is cached as features.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention

from logitbank.pipeline.runtime.kernels import has_quick_bfloat16
from logitbank.pipeline.settings import TopShape

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": gelu,
    "gelu_pytorch_tanh": partial(gelu, approximate="tanh"),
    "quick_gelu": lambda values: values * (1.702 * values).sigmoid(),
}


class Block(nn.Module):
    """A block of a vision transformer. It is ours, so that a checkpoint needs no other library."""

    gains: Tensor  # DINOv2's factors for the attention and the feed-forward part. Others have 1

    def __init__(self, shape: TopShape) -> None:
        super().__init__()
        width, self._heads, self._activation = shape.width, shape.heads, shape.activation
        self.first_norm, self.second_norm = (nn.LayerNorm(width, shape.epsilon) for _ in range(2))
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, shape.hidden), nn.Linear(shape.hidden, width)
        self.register_buffer("gains", torch.ones(2, width))

    def forward(self, tokens: Tensor) -> Tensor:
        projected = self.project(self.first_norm(tokens)).unflatten(-1, (3, self._heads, -1))
        mixed = scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4))
        tokens = tokens + self.gains[0] * self.merge(mixed.transpose(1, 2).flatten(2))
        hidden = ACTIVATIONS[self._activation](self.widen(self.second_norm(tokens)))
        return tokens + self.gains[1] * self.narrow(hidden)


class Top(nn.Module):
    """Frames × patches × features, in and out. It sees no class or register token."""

    def __init__(self, shape: TopShape) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(Block(shape) for _ in range(shape.blocks)))
        self.norm = nn.LayerNorm(shape.width, shape.epsilon)

    def forward(self, patches: Tensor) -> Tensor:
        """It trains in bfloat16 where that is quick, and always answers in float32."""
        is_rounded = self.training and has_quick_bfloat16()
        with torch.autocast(patches.device.type, torch.bfloat16, enabled=is_rounded):
            states = self.blocks(patches)
        return self.norm(states)
