"""Reading a loaded VLM's states, by the same fast paths that score it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d, adaptive_avg_pool2d

from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.teachers.base import Teacher, TowerOutput
from logitbank.pipeline.teachers.trie_scorers import (
    BlipScorer,
    DecoderScorer,
    InstructBlipScorer,
    TowerTeacher,
    TrieScorer,
)
from logitbank.pipeline.vlm.images import ImageEmbeddings, ImageEncoder, Images
from logitbank.pipeline.vlm.t5 import encode
from logitbank.pipeline.vlm.trie import Prompt


@dataclass
class StateCells(TowerTeacher):
    """One of a reader's methods, as a teacher with one answer."""

    encoder: ImageEncoder
    read: Callable[[Sequence[Row], Images], list[Tensor]]
    text: str | None = None  # asked in place of each row's question
    grid: int | None = None  # that an image's states are pooled to

    @torch.inference_mode()
    def score_with_tower(
        self, rows: Sequence[Row], answers: Sequence[str]
    ) -> tuple[Values, TowerOutput]:
        asked = [replace(row, question=self.text) for row in rows] if self.text else rows
        images = self.encoder.of(rows)
        by_row = [states.float() for states in self.read(asked, images)]
        if self.grid:
            by_row = [pooled(states, self.grid) for states in by_row]
        return torch.stack(by_row)[:, None].cpu().numpy(), self.encoder.new_among(images)


def pooled(states: Tensor, grid: int) -> Tensor:
    """The states, averaged down to at most grid² patches × features."""
    if states.ndim == 2:
        return adaptive_avg_pool1d(states.mT, min(len(states), grid**2)).mT
    return adaptive_avg_pool2d(states.permute(2, 0, 1), grid).flatten(1).mT


@dataclass(frozen=True)
class StateReader(ABC):
    """Reads one kind of model. Each method gives one tensor for each row, in the rows' order.

    An image's states are height × width × features, or positions × features if they form no grid.
    """

    scorer: TrieScorer

    @abstractmethod
    def given_to_language_model(self, rows: Sequence[Row], images: Images) -> list[Tensor]: ...

    @abstractmethod
    def at_image(self, rows: Sequence[Row], images: Images) -> list[Tensor]: ...

    def after_prompt(self, rows: Sequence[Row], images: Images) -> list[Tensor]:
        found: dict[int, Tensor] = {}
        for some in self.scorer.prompted(rows, images):
            found |= {n: some.decoding.advance()[end] for n, end in some.ends.items()}
        return [found[n] for n in range(len(rows))]


class DecoderReader(StateReader):
    scorer: DecoderScorer

    def given_to_language_model(self, rows: Sequence[Row], images: Images) -> list[Tensor]:
        return [images[row.image_key].embeddings[0] for row in rows]

    def at_image(self, rows: Sequence[Row], images: Images) -> list[Tensor]:
        prompts, found = list(map(_through_image, self.scorer.prompts(rows, images))), {}
        for some in self.scorer.having_read(rows, prompts):
            for n, end in some.ends.items():
                height, width = images[rows[n].image_key].grid
                states = some.decoding.advance()[end + 1 - height * width : end + 1]
                found[n] = states.unflatten(0, (height, width))
        return [found[n] for n in range(len(rows))]


class InstructBlipReader(StateReader):
    """Reads the Q-Former's queries as the image's positions. They have also read the text."""

    scorer: InstructBlipScorer

    def given_to_language_model(self, rows: Sequence[Row], images: Images) -> list[Tensor]:
        batches = self.scorer.embedded(rows, images)
        return [states for batch, _ in batches for states in batch[:, : self._queries]]

    def at_image(self, rows: Sequence[Row], images: Images) -> list[Tensor]:
        t5, batches = self.scorer.vlm.model.language_model, self.scorer.embedded(rows, images)
        encoded = (encode(t5, batch, lengths) for batch, lengths in batches)
        return [row for some, states in encoded for row in states[some.index[:, : self._queries]]]

    @property
    def _queries(self) -> int:
        return self.scorer.vlm.model.query_tokens.shape[1]


class BlipReader(StateReader):
    """BLIP's text attends to the image from outside, so the image's states are the tower's."""

    def given_to_language_model(self, rows: Sequence[Row], images: Images) -> list[Tensor]:
        # The first position is the class token.
        patches = [images[row.image_key].embeddings[0, 0, 1:] for row in rows]
        return [states.unflatten(0, (math.isqrt(len(states)), -1)) for states in patches]

    at_image = given_to_language_model


READERS: dict[type[Teacher], Callable[[Any], StateReader]] = {
    DecoderScorer: DecoderReader,
    InstructBlipScorer: InstructBlipReader,
    BlipScorer: BlipReader,
}


def _through_image(prompt: Prompt) -> Prompt:
    """The prompt up to its image, as a decoder's states there do not depend on what follows."""
    place = next(n for n, piece in enumerate(prompt) if isinstance(piece, ImageEmbeddings))
    return prompt[: place + 1]
