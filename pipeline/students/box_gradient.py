"""`box_losses` on the CPU, with its gradient worked out by hand.

It is some 200 operations on a few numbers each, which NumPy does far sooner than autograd.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logitbank.cache.values import Values
from logitbank.pipeline.data.boxes import has_box
from logitbank.pipeline.students.attention import LEAST_INSIDE, LEAST_SIDE, box_losses


def quick_box_losses(attention: Tensor, boxes: Tensor) -> Tensor:
    return (_BoxLosses.apply if attention.is_cpu else box_losses)(attention, boxes)


class _BoxLosses(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, attention: Tensor, boxes: Tensor) -> Tensor:
        values, corners = attention.detach().numpy(), boxes.numpy()
        losses, gradient = np.zeros(len(values), values.dtype), np.zeros_like(values)
        if (boxed := has_box(corners)).any():
            losses[boxed], gradient[boxed] = _with_gradient(values[boxed], corners[boxed])
        context.gradient = torch.from_numpy(gradient)
        return torch.from_numpy(losses)

    @staticmethod
    def backward(context: Any, *outputs: Tensor) -> tuple[Tensor, None]:
        return outputs[0][:, None, None] * context.gradient, None


def _with_gradient(attention: Values, boxes: Values) -> tuple[Values, Values]:
    """Each row's loss, and its gradient by the attention. Each head's shares must add up to 1."""
    heads, side = attention.shape[1], math.isqrt(attention.shape[2])
    # The patches' x and y, as 2 × patches.
    centres = (np.indices((side, side), np.float32)[::-1].reshape(2, -1) + 0.5) / side
    starts = np.maximum(centres - 0.5 / side, boxes[:, :2, None])
    ends = np.minimum(centres + 0.5 / side, boxes[:, 2:, None])
    cover = np.maximum(ends - starts + LEAST_SIDE, 0).prod(1, keepdims=True)
    cover /= cover.max(2, keepdims=True)
    inside = (attention * cover).sum(2, keepdims=True) + LEAST_INSIDE

    mean = attention.sum(1, keepdims=True) / heads
    middle = (mean * centres).sum(2)
    squares = np.square(centres - middle[..., None])
    half = np.sqrt(3 * (mean * squares).sum(2) + 0.25 / side**2)
    misfit, by_low, by_high = _misfit(middle - half, middle + half, boxes[:, :2], boxes[:, 2:])
    by_middle, by_variance = by_high + by_low, 1.5 * (by_high - by_low) / half
    by_mean = by_middle[..., None] * centres + by_variance[..., None] * squares
    gradient = (by_mean.sum(1, keepdims=True) - cover / inside) / heads
    return misfit - np.log(inside).sum((1, 2)) / heads, gradient


def _misfit(low: Values, high: Values, start: Values, end: Values) -> tuple[Values, Values, Values]:
    """1 - GIoU + L1 between the found and the true corners, and its gradients by the found ones."""
    shared = np.maximum(np.minimum(high, end) - np.maximum(low, start), 0)
    around = np.maximum(high, end) - np.minimum(low, start)
    sides = np.stack([high - low, end - start, shared, around])
    found, true, overlap, hull = sides.prod(2, keepdims=True)
    union = found + true - overlap
    distance = (abs(low - start) + abs(high - end)).sum(1)
    misfit = (2 - overlap / union - union / hull)[:, 0] + distance

    # An area's gradient by one side is the other side.
    by_union = overlap / union**2 - 1 / hull
    by_sides = by_union * sides[0, :, ::-1]
    by_shared = -(1 / union + by_union) * shared[:, ::-1] * (shared > 0)
    by_around = union / hull**2 * around[:, ::-1]
    by_low = np.sign(low - start) - by_sides - np.where(low > start, by_shared, by_around)
    by_high = np.sign(high - end) + by_sides + np.where(high < end, by_shared, by_around)
    return misfit, by_low, by_high
