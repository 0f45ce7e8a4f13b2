"""Many token sequences as trees, so that a shared prefix is computed once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from logitbank.pipeline.vlm.images import ImageEmbeddings

Tokens = Sequence[int]
Prompt = Sequence[int | ImageEmbeddings]
ROOT = -1


@dataclass
class Trie:
    """Sequences with a node for each distinct prefix, numbered as they are added, parents first."""

    # Qwen-VL gives an image as many positions as its longer side has tokens.
    spatial: bool = False
    # In Gemma 3 an image's tokens see each other both ways.
    whole_images: bool = False
    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    images: dict[int, ImageEmbeddings] = field(default_factory=dict)  # by their first node
    _ends: dict[tuple[int, int | ImageEmbeddings], int] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, pieces: Iterable[int | ImageEmbeddings], after: int = ROOT) -> int:
        """The node at which these tokens and images end, when they follow the node `after`."""
        for piece in pieces:
            if (after, piece) not in self._ends:
                self._grow(after, piece)
                self._ends[after, piece] = len(self) - 1
            after = self._ends[after, piece]
        return after

    def plant(self, token: int) -> None:
        """Add a new root, even if another has the same token."""
        self._grow(ROOT, token)

    def roots(self, start: int) -> NDArray[np.intp]:
        """The root of each node from `start` on."""
        parents, nodes = np.array(self.parents), np.arange(start, len(self))
        while (is_below := parents[nodes] != ROOT).any():
            nodes = np.where(is_below, parents[nodes], nodes)
        return nodes

    def copy(self) -> Self:
        return replace(self, **{k: v.copy() for k, v in vars(self).items() if hasattr(v, "copy")})

    def last_seen(self, start: int) -> list[int]:
        """For each node from `start` on, the node whose prefix it sees: as a rule, itself."""
        last = list(range(start, len(self)))
        for first, image in self.images.items():
            if self.whole_images and first >= start:
                count = image.grid[0] * image.grid[1]
                last[first - start : first - start + count] = [first + count - 1] * count
        return last

    def _grow(self, parent: int, piece: int | ImageEmbeddings) -> None:
        position = 0 if parent == ROOT else self.positions[parent] + 1
        if isinstance(piece, ImageEmbeddings):
            first, count = len(self), piece.grid[0] * piece.grid[1]
            self.images[first] = piece
            self.tokens += [0] * count
            self.parents += [parent, *range(first, first + count - 1)]
            self.positions += range(position, position + count)
            if self.spatial:
                self.positions[-1] = position + max(piece.grid) - 1
        else:
            self.tokens.append(piece)
            self.parents.append(parent)
            self.positions.append(position)


def tree_size(prompts: Iterable[Prompt]) -> int:
    trie = Trie()
    for prompt in prompts:
        trie.add(prompt)
    return len(trie)


def within_budget(count: int, cost: Callable[[int], int], budget: int) -> Iterator[slice]:
    """Split `count` items into runs that cost at most `budget`, or hold one item."""
    start = spent = 0
    for n in range(count):
        if n > start and spent + cost(n) > budget:
            yield slice(start, n)
            start, spent = n, 0
        spent += cost(n)
    yield slice(start, count)


def split_trie(answers: Sequence[Tokens], budget: int) -> list[tuple[list[int], int]]:
    """Groups of answers, by number, each with the count of its nodes. Like ones stay together."""
    groups: list[list[int]] = [[]]
    nodes: list[set[tuple[int, ...]]] = [set()]
    for n in sorted(range(len(answers)), key=lambda n: list(answers[n])):
        prefixes = {tuple(answers[n][:length]) for length in range(1, len(answers[n]))}
        if groups[-1] and len(nodes[-1]) + len(prefixes - nodes[-1]) > budget:
            groups.append([])
            nodes.append(set())
        groups[-1].append(n)
        nodes[-1] |= prefixes
    return list(zip(groups, map(len, nodes), strict=True))
