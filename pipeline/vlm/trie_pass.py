"""Running a language model over a trie. Scoring, tuning and replying all go through here.

A node attends to itself and its ancestors. One mask over the trie would cost the square of its
size, so runs of nodes form blocks, and a block is given only the keys that one of its nodes sees.
"""

import copy
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.vlm.trie import ROOT, Trie

BLOCK = 48
# Each layer's keys and values: nodes × attention heads × width.
Memory = dict[int, tuple[Tensor, Tensor]]


@dataclass
class _Block:
    """A run of nodes, and the keys that any of them sees."""

    nodes: list[int] = field(default_factory=list)
    # For each of those, the last node that it sees.
    lasts: list[int] = field(default_factory=list)
    # Each key's node, in order, and as bits the keys that it sees.
    sees: dict[int, int] = field(default_factory=dict)

    def lacking(self, node: int, parents: list[int]) -> list[int]:
        """The node and its ancestors, oldest first, as far as they are not keys yet."""
        chain = []
        while node != ROOT and node not in self.sees:
            chain.append(node)
            node = parents[node]
        return chain[::-1]

    def add(self, node: int, last: int, parents: list[int]) -> None:
        for key in self.lacking(last, parents):
            self.sees[key] = self.sees.get(parents[key], 0) | 1 << len(self.sees)
        self.nodes.append(node)
        self.lasts.append(last)

    def visible(self, rows: int, keys: int) -> NDArray[np.bool_]:
        """Rows × keys. Padding sees the first key, as a softmax over nothing is not a number."""
        bits = [self.sees[last] for last in self.lasts] + [1] * (rows - len(self.nodes))
        content = b"".join(row.to_bytes(keys // 8 + 1, "little") for row in bits)
        by_row = np.frombuffer(content, np.uint8).reshape(rows, -1)
        return np.unpackbits(by_row, axis=1, count=keys, bitorder="little").astype(bool)


def _blocks_of(trie: Trie, start: int) -> list[_Block]:
    blocks = [_Block()]
    for node, last in enumerate(trie.last_seen(start), start):
        block = blocks[-1]
        elsewhere = block.nodes and len(block.lacking(last, trie.parents)) > BLOCK
        if elsewhere or len(block.nodes) == BLOCK:
            blocks.append(_Block())
        blocks[-1].add(node, last, trie.parents)
    return blocks


class Layout(NamedTuple):
    """The blocks of a pass, as tensors. Each is padded to the most rows and keys of any."""

    asking: Tensor  # blocks × rows: each row's node, counted from the first that is run
    asked: Tensor  # blocks × keys: each key's node
    real: Tensor  # the places of the rows that are no padding
    mask: Tensor  # blocks × 1 × rows × keys, to be added to the scores
    positions: Tensor  # of all the trie's nodes

    @classmethod
    def of(cls, trie: Trie, start: int, like: Tensor) -> Self:
        """The layout of the nodes from `start` on."""
        blocks = _blocks_of(trie, start)
        rows, keys = max(len(b.nodes) for b in blocks), max(len(b.sees) for b in blocks)
        asking = [[node - start for node in b.nodes] + [0] * (rows - len(b.nodes)) for b in blocks]
        asked = [[*b.sees] + [0] * (keys - len(b.sees)) for b in blocks]
        real = [n * rows + row for n, b in enumerate(blocks) for row in range(len(b.nodes))]
        seen = send(np.stack([block.visible(rows, keys) for block in blocks])[:, None], like.device)
        mask = like.new_zeros(seen.shape).masked_fill(~seen, -torch.inf)
        return cls(*(send(p, like.device) for p in (asking, asked, real, mask, trie.positions)))


class TreeAttention:
    """Attention for the nodes of a layout.

    `past` has the earlier nodes' keys and values, and `kept` is given those of all the nodes.
    """

    def __init__(self, layout: Layout, past: Memory, kept: Memory | None) -> None:
        self.layout, self.past, self.kept = layout, past, kept
        self._masks: dict[int | None, Tensor] = {}

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None = None,
    ) -> Tensor:
        """Takes and gives nodes × attention heads × width."""
        if earlier := self.past.get(layer):
            key, value = torch.cat([earlier[0], key]), torch.cat([earlier[1], value])
        if self.kept is not None:
            self.kept[layer] = key, value
        # As plain numbers these are constants to the engine, which then knows each tensor's width.
        heads, shared, width = (int(size) for size in (query.shape[1], *key.shape[1:]))
        # Attention heads that share keys go as more rows of one, or CUDA would not fuse a mask.
        group, (blocks, rows) = heads // shared, self.layout.asking.shape
        if window not in self._masks:
            self._masks[window] = self._within(window).repeat(1, 1, group, 1)
        asking = _rows_at(query, self.layout.asking).view(blocks, rows, shared, group, width)
        mixed = scaled_dot_product_attention(
            asking.permute(0, 2, 3, 1, 4).reshape(blocks, shared, -1, width),
            in_blocks(key, self.layout.asked),
            in_blocks(value, self.layout.asked),
            self._masks[window],
            scale=scale,
        )
        by_node = mixed.reshape(blocks, heads, rows, width).transpose(1, 2)
        return by_node.reshape(-1, heads, width).index_select(0, self.layout.real)

    def add_bias(self, by_distance: Tensor) -> None:
        """Add T5's bias, attention heads × distances, to every layer's score of each key."""
        bias = by_distance[:, self._behind().clamp(min=0)].transpose(0, 1)
        self.layout = self.layout._replace(mask=(self.layout.mask + bias).contiguous())

    def _within(self, window: int | None) -> Tensor:
        """The mask of a layer that sees only the last `window` positions, if it has a window."""
        if window is None:
            return self.layout.mask
        return self.layout.mask.masked_fill(self._behind()[:, None] >= window, -torch.inf)

    def _behind(self) -> Tensor:
        """Blocks × rows × keys: by how many positions each key comes before each row."""
        asking, asked, real, _, positions = self.layout
        # Rows of padding stay at position 0, and so keep the key that they see.
        of_rows = positions.new_zeros(asking.numel()).index_copy_(0, real, positions[-len(real) :])
        return of_rows.view_as(asking)[:, :, None] - positions[asked][:, None]


def in_blocks(by_token: Tensor, index: Tensor) -> Tensor:
    """Blocks × attention heads × tokens × width, from tokens × attention heads × width."""
    return _rows_at(by_token, index).transpose(1, 2)


def _rows_at(by_token: Tensor, index: Tensor) -> Tensor:
    """`by_token[index]`, by a quicker kernel."""
    widths = map(int, by_token.shape[1:])
    return by_token.index_select(0, index.flatten()).view(*index.shape, *widths)


class TrieModel(Protocol):
    """A language model that can run over a trie."""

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
        """Every node's last hidden state in a grown copy of the trie. Nothing is remembered."""
        return self._run(larger, None)

    def fork(self) -> Self:
        """A copy that can grow and advance while this one stays as it is."""
        other = copy.copy(self)
        other.trie, other._memory = self.trie.copy(), dict(self._memory)
        return other

    def _run(self, trie: Trie, kept: Memory | None) -> Tensor:
        if (start := len(self._states)) == len(trie):
            return self._states
        tree = TreeAttention(Layout.of(trie, start, self._states), self._memory, kept)
        return torch.cat([self._states, self._model.run(trie, start, tree)])
