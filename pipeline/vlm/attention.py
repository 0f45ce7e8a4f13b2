"""The attention that our loaded models run, in place of transformers' own."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from logitbank.pipeline.runtime.onednn import product, suits_onednn

NAME = "logitbank"
# From here on, a call for each head costs less than PyTorch's fused kernel loses to MKL.
LONG = 512


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Takes batch × heads × tokens × width, and gives batch × tokens × heads × width."""
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    if tree := options.get("tree"):
        window = options.get("sliding_window")
        return tree.attend(module.layer_idx, query[0], key[0], value[0], scale, window)[None], None
    whole = (
        attention_mask is None and not options.get("is_causal", True) and query.shape == key.shape
    )
    if whole and key.shape[2] >= LONG and suits_onednn(key) and not key.requires_grad:
        return _by_head(query * scale, key, value), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)


def _by_head(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    mixed = torch.empty_like(query)
    for row in range(len(query)):
        for head in range(query.shape[1]):
            weights = product(query[row, head].contiguous(), key[row, head].contiguous())
            torch.softmax(weights, -1, out=weights)
            mixed[row, head] = product(weights, value[row, head].contiguous().T)
    return mixed.transpose(1, 2)


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
