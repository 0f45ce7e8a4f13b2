"""Reading a loaded VLM's states, by the same fast paths that score it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d, adaptive_avg_pool2d

from logitbank.cache.values import Values
from logitbank.pipeline.data.conversations import asking
from logitbank.pipeline.data.rows import Row, by_frame, pieces
from logitbank.pipeline.teachers.instructblip_scorer import TRIE_NODES, InstructBlipScorer
from logitbank.pipeline.vlm.decoder import Decoder, Decoding
from logitbank.pipeline.vlm.image_encoder import ImageEncoder
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.pipeline.vlm.t5 import AnswerTrie, Encoded
from logitbank.pipeline.vlm.trie import Prompt, tree_size, within_budget
from logitbank.pipeline.vlm.vision_tower import ImageEmbeddings


class StateReader(Protocol):
    """Each method gives one tensor for each row, in the rows' order.

    An image's states are height × width × features, or positions × features if they form no grid.
    """

    def expect(self, rows: Sequence[Row]) -> None: ...

    def tower_output(self, rows: Sequence[Row]) -> list[Tensor]:
        """Levels × height × width × features."""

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

    def expect(self, rows: Sequence[Row]) -> None:
        self.reader.expect(rows)

    @torch.inference_mode()
    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        asked = [replace(row, question=self.text) for row in rows] if self.text else rows
        states = [own.float() for own in self.read(asked)]
        if self.grid:
            states = [pooled(own, self.grid) for own in states]
        return torch.stack(states)[:, None].cpu().numpy()

    @torch.inference_mode()
    def each(self, rows: Sequence[Row]) -> list[Values]:
        """Each row's states as they are read, whatever their shapes."""
        return [own.float().cpu().numpy() for own in self.read(rows)]


def pooled(states: Tensor, grid: int) -> Tensor:
    """Patches × features."""
    if states.ndim == 2:
        return adaptive_avg_pool1d(states.mT, min(len(states), grid**2)).mT
    return adaptive_avg_pool2d(states.permute(2, 0, 1), grid).flatten(1).mT


class DecoderReader:
    """A frame is one tree, so its image runs once for all its questions."""

    def __init__(self, vlm: LoadedVlm, embeddings: Mapping[str, Values] | None = None) -> None:
        self.vlm, self.node_budget = vlm, vlm.tokens_at_once()
        self._decoder, self._encoder = Decoder(vlm), ImageEncoder(vlm, embeddings)

    def expect(self, rows: Sequence[Row]) -> None:
        self._encoder.expect(rows)

    def tower_output(self, rows: Sequence[Row]) -> list[Tensor]:
        images = self._encoder.of(rows)
        return [images[row.image_key].embeddings for row in rows]

    def given_to_language_model(self, rows: Sequence[Row]) -> list[Tensor]:
        return [levels[0] for levels in self.tower_output(rows)]

    def at_image(self, rows: Sequence[Row]) -> list[Tensor]:
        images, found = self._encoder.of(rows), {}
        prompts = {row.key: _through_image(self._prompt(row, images)) for row in rows}
        for row, states in self._run(rows, prompts):
            height, width = images[row.image_key].grid
            found[row.key] = states[-height * width :].unflatten(0, (height, width))
        return [found[row.key] for row in rows]

    def after_prompt(self, rows: Sequence[Row]) -> list[Tensor]:
        images = self._encoder.of(rows)
        prompts = {row.key: self._prompt(row, images) for row in rows}
        found = {row.key: states[-1] for row, states in self._run(rows, prompts)}
        return [found[row.key] for row in rows]

    def _prompt(self, row: Row, images: Mapping[str, ImageEmbeddings]) -> Prompt:
        return self._decoder.prompt(asking(row, self.vlm.tokenization.prompt), images)

    def _run(
        self, rows: Sequence[Row], prompts: Mapping[str, Prompt]
    ) -> Iterator[tuple[Row, Tensor]]:
        """Each row, with the states of the trie's nodes up to the one where its prompt ends."""
        frames = by_frame(rows)
        sizes = [tree_size(prompts[row.key] for row in frame) for frame in frames]
        for part in within_budget(len(frames), sizes.__getitem__, self.node_budget):
            decoding, some = Decoding(self._decoder), [r for own in frames[part] for r in own]
            ends = [decoding.trie.add(prompts[row.key]) for row in some]
            states = decoding.advance()
            yield from ((row, states[: end + 1]) for row, end in zip(some, ends, strict=True))


def _through_image(prompt: Prompt) -> Prompt:
    """A decoder's states at the image do not depend on what follows it."""
    place = next(n for n, piece in enumerate(prompt) if isinstance(piece, ImageEmbeddings))
    return prompt[: place + 1]


class InstructBlipReader:
    """The image's positions are the Q-Former's queries, which also read the text."""

    def __init__(self, vlm: LoadedVlm, embeddings: Mapping[str, Values] | None = None) -> None:
        self._scorer = InstructBlipScorer(vlm, embeddings=embeddings)
        self._t5, self._queries = vlm.model.language_model, vlm.model.query_tokens.shape[1]
        self.node_budget = self._scorer.node_budget

    def expect(self, rows: Sequence[Row]) -> None:
        self._scorer.expect(rows)

    def tower_output(self, rows: Sequence[Row]) -> list[Tensor]:
        patches = self._scorer.patches(rows)
        return [patches[row.image_key][None, None] for row in rows]

    def given_to_language_model(self, rows: Sequence[Row]) -> list[Tensor]:
        return [own for embedded, _ in self._embedded(rows) for own in embedded[:, : self._queries]]

    def at_image(self, rows: Sequence[Row]) -> list[Tensor]:
        return [own for some in self._encoded(rows) for own in some.first_states(self._queries)]

    def after_prompt(self, rows: Sequence[Row]) -> list[Tensor]:
        start = AnswerTrie(self._t5, [])
        return [own for some in self._encoded(rows) for own in start.last_states(some)[:, 0]]

    def _embedded(self, rows: Sequence[Row]) -> Iterator[tuple[Tensor, list[int]]]:
        patches = self._scorer.patches(rows)
        for some in pieces(rows, max(1, self.node_budget // TRIE_NODES)):
            yield self._scorer.embed(some, patches)

    def _encoded(self, rows: Sequence[Row]) -> Iterator[Encoded]:
        return (Encoded(self._t5, *embedded) for embedded in self._embedded(rows))
