"""Reading a loaded VLM's states, by the same fast paths that score it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, cast

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d, adaptive_avg_pool2d

from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.teachers.trie_scorers import DecoderScorer, InstructBlipScorer, TrieScorer
from logitbank.pipeline.vlm.images import ImageEmbeddings, ImageEncoder
from logitbank.pipeline.vlm.t5 import Encoded
from logitbank.pipeline.vlm.trie import Prompt


class StateReader(Protocol):
    """Each method gives one tensor for each row, in the rows' order.

    An image's states are height × width × features, or positions × features if they form no grid.
    """

    @property
    def scorer(self) -> TrieScorer: ...

    def given_to_language_model(self, rows: Sequence[Row]) -> list[Tensor]: ...

    def at_image(self, rows: Sequence[Row]) -> list[Tensor]: ...

    def after_prompt(self, rows: Sequence[Row]) -> list[Tensor]: ...


@dataclass(frozen=True)
class StateCells:
    """One of a reader's methods, as a teacher with one answer."""

    reader: StateReader
    read: Callable[[Sequence[Row]], list[Tensor]]
    text: str | None = None  # asked in place of each row's question
    grid: int | None = None  # that an image's states are pooled to

    @property
    def encoder(self) -> ImageEncoder:
        return self.reader.scorer.encoder

    def expect(self, rows: Sequence[Row]) -> None:
        self.encoder.expect(rows)

    @torch.inference_mode()
    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        asked = [replace(row, question=self.text) for row in rows] if self.text else rows
        states = [own.float() for own in self.read(asked)]
        if self.grid:
            states = [pooled(own, self.grid) for own in states]
        return torch.stack(states)[:, None].cpu().numpy()


def pooled(states: Tensor, grid: int) -> Tensor:
    """Patches × features."""
    if states.ndim == 2:
        return adaptive_avg_pool1d(states.mT, min(len(states), grid**2)).mT
    return adaptive_avg_pool2d(states.permute(2, 0, 1), grid).flatten(1).mT


@dataclass(frozen=True)
class DecoderReader:
    scorer: DecoderScorer

    def given_to_language_model(self, rows: Sequence[Row]) -> list[Tensor]:
        images = self.scorer.encoder.of(rows)
        return [images[row.image_key].embeddings[0] for row in rows]

    def at_image(self, rows: Sequence[Row]) -> list[Tensor]:
        prompts, found = list(map(_through_image, self.scorer.prompts(rows))), {}
        for some in self.scorer.having_read(rows, prompts):
            for n, end in some.ends.items():
                height, width = cast(ImageEmbeddings, prompts[n][-1]).grid
                states = some.decoding.advance()[end + 1 - height * width : end + 1]
                found[n] = states.unflatten(0, (height, width))
        return [found[n] for n in range(len(rows))]

    def after_prompt(self, rows: Sequence[Row]) -> list[Tensor]:
        return _after_prompt(self.scorer, rows)


@dataclass(frozen=True)
class InstructBlipReader:
    """The image's positions are the Q-Former's queries, which also read the text."""

    scorer: InstructBlipScorer

    def given_to_language_model(self, rows: Sequence[Row]) -> list[Tensor]:
        return [own for _, some, _ in self.scorer.embedded(rows) for own in some[:, : self._count]]

    def at_image(self, rows: Sequence[Row]) -> list[Tensor]:
        t5 = self.scorer.vlm.model.language_model
        encoded = (Encoded(t5, some, lengths) for _, some, lengths in self.scorer.embedded(rows))
        return [own for some in encoded for own in some.first_states(self._count)]

    def after_prompt(self, rows: Sequence[Row]) -> list[Tensor]:
        return _after_prompt(self.scorer, rows)

    @property
    def _count(self) -> int:
        return self.scorer.vlm.model.query_tokens.shape[1]


def _after_prompt(scorer: TrieScorer, rows: Sequence[Row]) -> list[Tensor]:
    found: dict[int, Tensor] = {}
    for some in scorer.prompted(rows):
        found |= {n: some.decoding.advance()[end] for n, end in some.ends.items()}
    return [found[n] for n in range(len(rows))]


def _through_image(prompt: Prompt) -> Prompt:
    """A decoder's states at the image do not depend on what follows it."""
    place = next(n for n, piece in enumerate(prompt) if isinstance(piece, ImageEmbeddings))
    return prompt[: place + 1]
