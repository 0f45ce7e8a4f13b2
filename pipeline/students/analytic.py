"""An analytic head: ridge regression on fixed random features of image × question.

Its Gram matrix and class sums add up across tasks, so fitting it task by task gives exactly the
head that all the rows at once would give. It forgets nothing.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, normalize

from logitbank.pipeline.students.words import BUCKETS, hashed_words

QUESTION_WIDTH, PATCH_WIDTH = 256, 32
# Inverse length scales of the Gaussian kernel that the features approximate, on unit vectors.
QUESTION_SCALE, SCENE_SCALE, LAYOUT_SCALE = 2.0, 1.0, 1.0


class AnalyticHead(nn.Module):
    """Half of the features see the scene as a whole, and half see what lies where."""

    words: Tensor
    question: Tensor
    scene: Tensor
    patch: Tensor
    layout: Tensor
    phase: Tensor
    weight: Tensor
    share: Tensor

    def __init__(self, shape: Sequence[int], size: int, answers: int) -> None:
        super().__init__()
        patches, width = shape
        # NumPy promises never to change this generator, so the projections need not be stored.
        chance = np.random.RandomState(0)
        shapes = {
            "words": (BUCKETS, QUESTION_WIDTH),
            "question": (QUESTION_WIDTH, size),
            "scene": (width, size // 2),
            "patch": (width, PATCH_WIDTH),
            "layout": (patches * PATCH_WIDTH, size - size // 2),
        }
        for name, dimensions in shapes.items():
            drawn = torch.tensor(chance.standard_normal(dimensions), dtype=torch.float32)
            self.register_buffer(name, drawn, persistent=False)
        phase = torch.tensor(chance.uniform(0, 2 * math.pi, size), dtype=torch.float32)
        self.register_buffer("phase", phase, persistent=False)
        self.register_buffer("weight", torch.zeros(size, answers))
        self.register_buffer("share", torch.zeros(()))

    def features(self, patches: Tensor, questions: Sequence[str]) -> Tensor:
        pieces = hashed_words(questions).to(patches.device).flatten(1)
        asked = normalize(embedding_bag(pieces, self.words, mode="sum", padding_idx=0))
        scene = normalize(patches.mean(1)) @ self.scene
        layout = normalize((patches @ self.patch).flatten(1)) @ self.layout
        seen = torch.cat([SCENE_SCALE * scene, LAYOUT_SCALE * layout], dim=1)
        angles = QUESTION_SCALE * asked @ self.question + seen + self.phase
        return angles.cos() * math.sqrt(2 / len(self.phase))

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
