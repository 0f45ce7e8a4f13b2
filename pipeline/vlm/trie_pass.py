"""Running a language model over a trie. Scoring, tuning and replying all go through here."""

import copy
from typing import Protocol, Self

import torch
from torch import Tensor

from logitbank.pipeline.vlm.tree_attention import Memory, TreeAttention
from logitbank.pipeline.vlm.trie import Trie


class TrieModel(Protocol):
    @property
    def no_states(self) -> Tensor:
        """An empty tensor with the width, type and device of its hidden states."""

    def new_trie(self) -> Trie: ...

    def run(self, trie: Trie, start: int, tree: TreeAttention) -> Tensor:
        """The last hidden states of the nodes from `start` on."""


class Decoding:
    """A trie, and what the model has computed of it so far."""

    def __init__(self, model: TrieModel) -> None:
        self._model, self.trie, self._states = model, model.new_trie(), model.no_states
        self._memory: Memory = {}

    def advance(self) -> Tensor:
        """Every node's last hidden state. Only new nodes are run, and they are remembered."""
        self._states = self._run(self.trie, self._memory)
        return self._states

    def peek(self, larger: Trie) -> Tensor:
        """The same for a copy of the trie that has grown, of which nothing is remembered."""
        return self._run(larger, None)

    def fork(self) -> Self:
        """One that can grow and advance while this one stays as it is."""
        other = copy.copy(self)
        other.trie, other._memory = self.trie.copy(), dict(self._memory)
        return other

    def _run(self, trie: Trie, kept: Memory | None) -> Tensor:
        if (start := len(self._states)) == len(trie):
            return self._states
        tree = TreeAttention(trie, start, self._states, self._memory, kept)
        return torch.cat([self._states, self._model.run(trie, start, tree)])
