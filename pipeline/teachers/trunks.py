"""Cutting one of transformers' vision transformers into a frozen trunk and a student's top.

The kinds name their layers differently, and so do releases of transformers, but they keep them in
one order. So most layers are found by their type and their place.
"""

from typing import Any

import torch
from torch import Tensor, nn

LAST_NORMS = ("layernorm", "post_layernorm")
# The names of the layers that make the queries, the keys and the values.
PROJECTIONS = (("q_proj", "query"), ("k_proj", "key"), ("v_proj", "value"))


def cut_off_top(model: Any, count: int) -> tuple[list[nn.Module], nn.Module]:
    """Take the last `count` blocks and the last norm out of the model, and return them."""
    blocks = next(part for part in model.modules() if isinstance(part, nn.ModuleList))
    top = list(blocks[-count:])
    del blocks[-count:]
    tower = getattr(model, "vision_model", model)
    name = next(name for name in LAST_NORMS if hasattr(tower, name))
    norm = getattr(tower, name)
    setattr(tower, name, nn.Identity())
    return top, norm


def as_top_weights(blocks: list[nn.Module], norm: nn.Module) -> dict[str, Tensor]:
    """Their weights, under the names that they have in students/top.py."""
    weights = norm.state_dict(prefix="norm.")
    for number, block in enumerate(blocks):
        weights |= {f"blocks.{number}.{name}": value for name, value in _of_block(block).items()}
    return weights


def _of_block(block: nn.Module) -> dict[str, Tensor]:
    linear = {name: part for name, part in block.named_modules() if isinstance(part, nn.Linear)}
    projections = [
        linear.pop(next(name for name in linear if name.endswith(names))) for names in PROJECTIONS
    ]
    norms = [part for part in block.modules() if isinstance(part, nn.LayerNorm)]
    gains: list[Tensor] = [w for name, w in block.named_parameters() if name.endswith("lambda1")]
    zeros = torch.zeros_like(norms[0].weight)
    weights = {
        "project.weight": torch.cat([layer.weight for layer in projections]),
        "project.bias": torch.cat([zeros if p.bias is None else p.bias for p in projections]),
        "gains": torch.stack(gains or 2 * [1 + zeros]),
    }
    names = "first_norm", "second_norm", "merge", "widen", "narrow"
    for name, layer in zip(names, [*norms, *linear.values()], strict=True):
        weights |= layer.state_dict(prefix=f"{name}.")
    return weights
