"""Fixed random features of image × question, for the analytic heads and their router."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag, linear, normalize, pad

from logitbank.pipeline.runtime.onednn import product, suits_onednn
from logitbank.pipeline.students.word_order import ORDER_WIDTH, whole_sequence, word_pairs
from logitbank.pipeline.students.words import BUCKETS, hashed_words

QUESTION_WIDTH, LAYOUT_WIDTH = 256, 2048
# Inverse length scales, on unit vectors, of the question, the mean patch and the whole grid.
SCALES = (1.4, 0.7, 0.7)
# The same of the question's pairs of words, and of its whole sequence.
PAIR_SCALE, SEQUENCE_SCALE = 0.4, 0.2
ROUTER_FEATURES = 256


class Projections(NamedTuple):
    words: Tensor
    shuffle: Tensor
    signs: Tensor
    directions: Tensor
    phases: Tensor
    order_directions: Tensor


@lru_cache(maxsize=1)
def _projections(patches: int, width: int, size: int, device: torch.device) -> Projections:
    # NumPy promises never to change this generator, so checkpoints need not hold what it draws.
    chance = np.random.RandomState(0)

    def tensor(values: NDArray[np.float64]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=device)

    return Projections(
        words=tensor(chance.standard_normal((BUCKETS, QUESTION_WIDTH))),
        shuffle=torch.tensor(chance.permutation(patches * width), device=device),
        signs=tensor(chance.choice([-1.0, 1.0], patches * width)),
        directions=tensor(chance.standard_normal((QUESTION_WIDTH + width + LAYOUT_WIDTH, size))),
        phases=tensor(chance.uniform(0, 2 * math.pi, size)),
        order_directions=tensor(chance.standard_normal((ORDER_WIDTH, size))),
    )


def random_features(
    patches: Tensor, questions: Sequence[str], size: int, ordered: bool = True
) -> Tensor:
    """Random Fourier features of a Gaussian kernel on the question times one on the image.

    Without `ordered` they ignore the words' order, as the heads of earlier releases need.
    """
    fixed = _projections(patches.shape[1], patches.shape[2], size, patches.device)
    pieces = hashed_words(questions, patches.device)
    asked = embedding_bag(pieces.flatten(1), fixed.words, mode="sum", padding_idx=0)
    # Shuffled, signed and folded, the grid keeps its distances in far fewer numbers.
    layout = patches.flatten(1)[:, fixed.shuffle] * fixed.signs
    layout = pad(layout, (0, -layout.shape[1] % LAYOUT_WIDTH))
    layout = layout.unflatten(1, (-1, LAYOUT_WIDTH)).sum(1)
    parts = zip(SCALES, (asked, patches.mean(1), layout), strict=True)
    point = torch.cat([scale * normalize(part) for scale, part in parts], dim=1)
    multiply = product if suits_onednn(point) and not point.requires_grad else linear
    angles = multiply(point, fixed.directions.T, fixed.phases)
    if ordered:
        words = pieces[..., 0]
        order = PAIR_SCALE * word_pairs(words) + SEQUENCE_SCALE * whole_sequence(words)
        angles = angles.addmm(order, fixed.order_directions)
    return angles.cos() * math.sqrt(2 / size)


def routing_features(features: Tensor) -> Tensor:
    """So few that their Gram matrix, which is carried on, holds far less than the rows did."""
    some = features[:, :ROUTER_FEATURES]
    return some * math.sqrt(features.shape[1] / some.shape[1])
