"""The two costly parts of the pooling student's training on a CPU, with their gradients by hand.

Autograd makes more passes over rows × patches × width, and sorts all the words' pieces.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import embedding_bag, gelu


class Attend(torch.autograd.Function):
    """`PoolingStudent._attended`, from its frames' patches and each row's frame."""

    @staticmethod
    def forward(
        context: Any, seen: Tensor, frames: Tensor, guide: Tensor, weight: Tensor, bias: Tensor
    ) -> tuple[Tensor, Tensor]:
        scale, shift = guide[:, None].chunk(2, dim=2)
        scale, of_rows = 1 + scale, seen.index_select(0, frames)
        guided = torch.addcmul(shift, of_rows, scale)
        values, weight = gelu(guided), weight.expand(len(frames), -1, -1)
        # The bias is the same for all of a head's patches, so the softmax cancels it.
        attention = torch.bmm(weight, values.mT).softmax(2)
        context.save_for_backward(seen, frames, weight, scale, of_rows, guided, values, attention)
        return torch.bmm(attention, values), attention

    @staticmethod
    @once_differentiable
    def backward(context: Any, by_pooled: Tensor, by_attention: Tensor) -> tuple[Any, ...]:
        seen, frames, weight, scale, of_rows, guided, values, attention = context.saved_tensors
        by_scores = torch.baddbmm(by_attention, by_pooled, values.mT)
        by_scores = attention * (by_scores - (attention * by_scores).sum(2, keepdim=True))
        # The values are both pooled and scored, and one product adds up the two gradients.
        by_values = torch.cat([attention, by_scores], 1).mT @ torch.cat([by_pooled, weight], 1)
        by_guided = torch.ops.aten.gelu_backward(by_values, guided, grad_input=by_values)
        by_guide = torch.cat([(by_guided * of_rows).sum(1), by_guided.sum(1)], dim=1)
        by_seen = torch.zeros_like(seen).index_add_(0, frames, by_guided.mul_(scale))
        by_weight = torch.bmm(by_scores, values).sum(0)
        return by_seen, None, by_guide, by_weight, weight.new_zeros(len(by_weight))


class SumPieces(torch.autograd.Function):
    """Each row's sum of the vectors of its pieces, which are mostly the padding, 0."""

    @staticmethod
    def forward(context: Any, pieces: Tensor, vectors: Tensor) -> Tensor:
        context.save_for_backward(pieces, vectors)
        return embedding_bag(pieces, vectors, mode="sum", padding_idx=0)

    @staticmethod
    @once_differentiable
    def backward(context: Any, by_sums: Tensor) -> tuple[None, Tensor]:
        pieces, vectors = context.saved_tensors
        rows, places = pieces.nonzero(as_tuple=True)
        by_pieces = by_sums.index_select(0, rows)
        return None, torch.zeros_like(vectors).index_add_(0, pieces[rows, places], by_pieces)
