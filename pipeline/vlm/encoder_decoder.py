"""What encoder-decoder models share: rows without padding, and a trie that attends to its rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from logitbank.cache.values import Positions
from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.vlm.trie import Trie
from logitbank.pipeline.vlm.trie_pass import TreeAttention, in_blocks

# One layer's keys and values: sources × attention heads × tokens × width.
KeysAndValues = Sequence[Tensor]


class Unpadded:
    """Rows of unequal length, laid end to end. Only attention needs them side by side."""

    def __init__(self, lengths: Sequence[int], like: Tensor) -> None:
        present = np.arange(max(lengths)) < np.array(lengths)[:, None]
        self._real = send(np.flatnonzero(present), like.device)
        # Rows × positions: where each token lies, and what hides the padding from attention.
        self.index = send((present.cumsum() - 1).reshape(present.shape), like.device)
        absent = send(~present, like.device)[:, None, None]
        self.mask = like.new_zeros(absent.shape).masked_fill(absent, -torch.inf)

    def real(self, padded: Tensor) -> Tensor:
        """Tokens × width, from rows × positions × width."""
        return padded.flatten(0, 1).index_select(0, self._real)

    def by_row(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """Each of the parts, tokens × attention heads × width, with its rows side by side."""
        return [in_blocks(part, self.index) for part in parts]

    def attend(self, parts: Sequence[Tensor], bias: Tensor, scale: float) -> Tensor:
        """Attention within each row, from the tokens' queries, keys and values."""
        queries, keys, values = self.by_row(parts)
        return self.real(_mixed(queries, keys, values, bias, scale))


class CrossAttention:
    """Has each token attend to its source, a row or an image, whose keys are never copied."""

    def __init__(self, sources: Positions, device: torch.device, mask: Tensor | None = None):
        """`sources` has each token's, by number. `mask` hides their padding, if they have any."""
        first = sources.min()
        counts = np.bincount(sources - first)
        present = np.arange(counts.max()) < counts[:, None]
        order, asking = np.argsort(sources, kind="stable"), np.zeros(present.shape, np.intp)
        asking[present] = order
        self._sources = slice(first, first + len(counts))
        self._asking = send(asking, device)
        self._real = send(np.flatnonzero(present)[order.argsort()], device)
        self._mask = None if mask is None else mask[self._sources]

    def attend(self, queries: Tensor, memory: KeysAndValues, scale: float) -> Tensor:
        """Tokens × width, from their queries: tokens × attention heads × width."""
        keys, values = (part[self._sources] for part in memory)
        mixed = _mixed(in_blocks(queries, self._asking), keys, values, self._mask, scale)
        return mixed.flatten(0, 1).index_select(0, self._real)


class RowsDecoder(ABC):
    """A decoder over a trie, whose root number n starts the answers to the encoder's row n."""

    def __init__(self, rows: Unpadded, words: torch.nn.Embedding, start_token: int) -> None:
        self._rows, self._words, self._start_token = rows, words, start_token
        self.no_states = words.weight[:0]

    def new_trie(self) -> Trie:
        trie = Trie()
        for _ in range(len(self._rows.mask)):
            trie.plant(self._start_token)
        return trie

    def run(self, trie: Trie, start: int, tree: TreeAttention) -> Tensor:
        device = self.no_states.device
        cross = CrossAttention(trie.roots(start), device, self._rows.mask)
        words = self._words(send(trie.tokens[start:], device))
        return self.decode(words, trie.positions[start:], tree, cross)

    @abstractmethod
    def decode(
        self, words: Tensor, positions: list[int], tree: TreeAttention, cross: CrossAttention
    ) -> Tensor:
        """The states that the output layer takes, from some nodes' embeddings and positions."""


def _mixed(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float
) -> Tensor:
    mixed = scaled_dot_product_attention(queries, keys, values, bias, scale=scale)
    return mixed.transpose(1, 2).flatten(2)
