"""What the scorers share that take one row at a time, as the model's own processor gives it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from logitbank.cache.values import Values
from logitbank.pipeline.data.images import load_image
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.pipeline.vlm.trie import Tokens


class RowScorer(ABC):
    def __init__(self, vlm: LoadedVlm) -> None:
        self.vlm = vlm

    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        tokens = [self.vlm.tokenization.answer_tokens(answer) for answer in answers]
        asked = (self.vlm.inputs(load_image(row), row.question) for row in rows)
        return torch.stack([self.losses(inputs, tokens) for inputs in asked]).cpu().numpy()

    @abstractmethod
    def losses(self, inputs: Any, answers: Sequence[Tokens]) -> Tensor:
        """Each answer's V after one image and question."""
