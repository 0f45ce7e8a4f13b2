"""An analytic head: ridge regression on fixed random features of image × question.

Its Gram matrix and class sums add up across tasks, so fitting it task by task gives exactly the
head that all the rows at once would give. It forgets nothing.
"""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, normalize, pad

from logitbank.pipeline.students.words import BUCKETS, hashed_words

QUESTION_WIDTH, LAYOUT_WIDTH = 256, 2048
# Inverse length scales, on unit vectors, of the question, the mean patch and the whole grid.
SCALES = (1.4, 0.7, 0.7)


class Projections(NamedTuple):
    words: Tensor
    order: Tensor
    signs: Tensor
    directions: Tensor
    phases: Tensor


@lru_cache(maxsize=1)
def _projections(patches: int, width: int, size: int, device: torch.device) -> Projections:
    # NumPy promises never to change this generator, so checkpoints need not hold what it draws.
    chance = np.random.RandomState(0)

    def tensor(values: NDArray[np.float64]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=device)

    return Projections(
        words=tensor(chance.standard_normal((BUCKETS, QUESTION_WIDTH))),
        order=torch.tensor(chance.permutation(patches * width), device=device),
        signs=tensor(chance.choice([-1.0, 1.0], patches * width)),
        directions=tensor(chance.standard_normal((QUESTION_WIDTH + width + LAYOUT_WIDTH, size))),
        phases=tensor(chance.uniform(0, 2 * math.pi, size)),
    )


class AnalyticHead(nn.Module):
    weight: Tensor
    share: Tensor

    def __init__(self, size: int, answers: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(size, answers))
        self.register_buffer("share", torch.zeros(()))

    def features(self, patches: Tensor, questions: Sequence[str]) -> Tensor:
        """Random Fourier features of a Gaussian kernel on the question times one on the image."""
        size = len(self.weight)
        fixed = _projections(patches.shape[1], patches.shape[2], size, patches.device)
        pieces = hashed_words(questions).to(patches.device).flatten(1)
        asked = embedding_bag(pieces, fixed.words, mode="sum", padding_idx=0)
        # Shuffled, signed and folded, the grid keeps its distances in far fewer numbers.
        layout = patches.flatten(1)[:, fixed.order] * fixed.signs
        layout = pad(layout, (0, -layout.shape[1] % LAYOUT_WIDTH))
        layout = layout.unflatten(1, (-1, LAYOUT_WIDTH)).sum(1)
        parts = zip(SCALES, (asked, patches.mean(1), layout), strict=True)
        point = torch.cat([scale * normalize(part) for scale, part in parts], dim=1)
        return (point @ fixed.directions + fixed.phases).cos() * math.sqrt(2 / size)

    def mix(self, logits: Tensor, patches: Tensor, questions: Sequence[str]) -> Tensor:
        """Log-probabilities. Ridge scores estimate probabilities, so the two are averaged."""
        scores = (self.features(patches, questions) @ self.weight).clamp(min=0)
        # Far from every row it was fitted on, the scores fade and the network decides alone.
        scores = scores / scores.sum(1, keepdim=True).clamp(min=1)
        chances = self.share * scores + (1 - self.share) * logits.softmax(1)
        return chances.clamp(min=1e-12).log().log_softmax(1)


class RidgeSums:
    """All that ridge regression needs of any number of rows."""

    def __init__(self, head: AnalyticHead, carried: Mapping[str, Tensor]) -> None:
        size = len(head.weight)
        self._gram, self._sums = head.weight.new_zeros(size, size), torch.zeros_like(head.weight)
        # The Gram matrix is symmetric, so only its lower half is carried, and read by `solve`.
        self._lower = torch.ones_like(self._gram, dtype=torch.bool).tril()
        if "gram" in carried:
            self._gram[self._lower] = carried["gram"]
            self._sums[:, : carried["sums"].shape[1]] = carried["sums"]

    def add(self, features: Tensor, labels: Tensor) -> None:
        self._gram += features.T @ features
        self._sums.index_add_(1, labels, features.T)

    def solve(self, ridge: float) -> Tensor:
        penalised = self._gram.clone()
        penalised.diagonal().add_(ridge)
        return torch.cholesky_solve(self._sums, torch.linalg.cholesky(penalised))

    def state(self) -> dict[str, Tensor]:
        return {"gram": self._gram[self._lower], "sums": self._sums}
