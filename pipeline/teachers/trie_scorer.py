"""What the fast scorers share: once a prompt has run, its answers branch off it in a trie."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from logitbank.cache.shortlist import Known
from logitbank.cache.values import Mask, Positions, Values
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.vlm.answer_spans import AnswerSpans, Vocabulary
from logitbank.pipeline.vlm.decoding import Decoding
from logitbank.pipeline.vlm.image_encoder import ImageEncoder
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.pipeline.vlm.search import AnswerTree, Search, search_together
from logitbank.pipeline.vlm.trie import Tokens, split_trie, within_budget

# A search remembers the nodes of up to this many passes. It runs an older one again if it must.
PASSES_KEPT = 3
# The row and column of some cells, and their V, for which a GPU has not yet been waited.
Part = tuple[Positions, Tensor]
# A teacher's calls all have the same answers.
_tree_of, _groups_of = lru_cache(1)(AnswerTree), lru_cache(1)(split_trie)


@dataclass(frozen=True)
class Prompted:
    """Some rows whose prompts the model has read."""

    decoding: Decoding
    ends: Mapping[int, int]  # for each row's place in the call, the node that its answers follow


class TrieScorer(ABC):
    vocabulary: Vocabulary

    def __init__(
        self,
        vlm: LoadedVlm,
        node_budget: int | None = None,
        embeddings: Mapping[str, Values] | None = None,
    ) -> None:
        self.vlm, self.node_budget = vlm, node_budget or vlm.tokens_at_once()
        self.encoder = ImageEncoder(vlm, embeddings)

    @abstractmethod
    def prompted(self, rows: Sequence[Row]) -> Iterator[Prompted]:
        """All the rows, as many at a time as there is room for."""

    def expect(self, rows: Sequence[Row]) -> None:
        self.encoder.expect(rows)

    @torch.inference_mode()
    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        tokens, wanted = self._tokens(answers), np.ones((len(rows), len(answers)), bool)
        parts = [own for some in self.prompted(rows) for own in self._whole(some, tokens, wanted)]
        return _placed(parts, wanted.shape)

    @torch.inference_mode()
    def score_lacking(
        self, rows: Sequence[Row], answers: Sequence[str], known: Known
    ) -> tuple[Values, Values]:
        """V, which is infinite where it was not needed, and each row's floor under those cells."""
        tokens, whole = self._tokens(answers), known.lacking & ~known.searched[:, None]
        searches = {
            row: Search(_tree_of(tokens), known.lacking[row], known.best[row])
            for row in np.flatnonzero(known.searched & known.lacking.any(1)).tolist()
        }
        parts: list[Part] = []
        for some in self.prompted(rows):
            parts += self._whole(some, tokens, whole)
            own = {row: searches[row] for row in some.ends if row in searches}
            search_together(own, _Rounds(some, self.vocabulary, self.node_budget).losses)
        losses, floors = _placed(parts, whole.shape), np.full(len(rows), np.inf, np.float32)
        for row, search in searches.items():
            losses[row], floors[row] = search.losses, search.floor
        return losses, floors

    def _tokens(self, answers: Sequence[str]) -> tuple[Tokens, ...]:
        return tuple(tuple(self.vlm.tokenization.answer_tokens(answer)) for answer in answers)

    def _whole(self, some: Prompted, answers: tuple[Tokens, ...], wanted: Mask) -> list[Part]:
        """Every cell of these rows that is wanted."""
        tries = [
            (row, own.tolist(), min(nodes, sum(len(answers[n]) for n in own)))
            for row in some.ends
            for group, nodes in (_groups_of(answers, self.node_budget) if wanted[row].any() else ())
            if len(own := np.array(group)[wanted[row, group]])
        ]
        scored = []
        for part in within_budget(len(tries), lambda n: tries[n][2], self.node_budget):
            if cells := [(row, n) for row, columns, _ in tries[part] for n in columns]:
                spans = AnswerSpans(trie := some.decoding.trie.copy())
                for row, n in cells:
                    spans.add(some.ends[row], answers[n])
                losses = spans.losses(some.decoding.peek(trie), self.vocabulary)
                scored.append((np.array(cells), losses))
        return scored


def _placed(parts: Sequence[Part], shape: tuple[int, ...]) -> Values:
    values = np.full(shape, np.inf, np.float32)
    for cells, losses in parts:
        values[tuple(cells.T)] = losses.cpu().numpy()
    return values


class _Rounds:
    """The model's side of a search."""

    def __init__(self, prompted: Prompted, vocabulary: Vocabulary, budget: int) -> None:
        self._prompted, self._vocabulary, self._budget = prompted, vocabulary, budget
        self._decoding = prompted.decoding.fork()

    def losses(self, asked: Sequence[tuple[int, Tokens, Tokens]]) -> list[float]:
        start, found, edges = self._prompted.decoding, list[Tensor](), list[tuple[int, int]]()
        before = len(self._decoding.trie)
        for number, (row, tokens, following) in enumerate(asked, 1):
            if not edges and before - len(start.trie) >= PASSES_KEPT * self._budget:
                self._decoding, before = start.fork(), len(start.trie)
            node = self._decoding.trie.add(tokens, self._prompted.ends[row])
            edges += [(node, token) for token in following]
            if len(self._decoding.trie) - before >= self._budget or number == len(asked):
                found.append(self._vocabulary.after_nodes(self._decoding.advance(), edges))
                before, edges = len(self._decoding.trie), []
        return torch.cat(found).tolist()
