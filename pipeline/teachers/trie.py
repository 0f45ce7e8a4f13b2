"""Many token sequences as one tree, decoded in one pass. Shared prefixes are computed once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

Tokens = Sequence[int]
# The most logits that are held at once: 64 MB of float32.
LOGITS_AT_ONCE = 2**24


@dataclass(frozen=True)
class Trie:
    """A node is a distinct prefix. An edge is a node and a token whose loss after it is needed."""

    tokens: Tensor
    depth: Tensor
    visible: Tensor  # nodes × nodes: a node sees itself and its ancestors
    scored: Tensor  # the nodes that have an edge
    edge_node: Tensor  # by position in `scored`
    edge_token: Tensor
    paths: Tensor  # each pair's edges, padded with one past the last

    @classmethod
    def of(
        cls, contexts: Sequence[Tokens], answers: Sequence[Tokens], device: torch.device
    ) -> Self:
        """The tree of every answer after every context."""
        nodes: dict[tuple[int, int], int] = {}
        edges: dict[tuple[int, int], int] = {}
        paths = []
        for context in contexts:
            end = -1
            for token in context:
                end = nodes.setdefault((end, token), len(nodes))
            for answer in answers:
                node, path = end, []
                for token in answer[:-1]:
                    path.append(edges.setdefault((node, token), len(edges)))
                    node = nodes.setdefault((node, token), len(nodes))
                paths.append([*path, edges.setdefault((node, answer[-1]), len(edges))])

        visible = np.eye(len(nodes), dtype=bool)
        for (parent, _), node in nodes.items():
            if parent >= 0:
                visible[node] |= visible[parent]
        scored, edge_node = np.unique([node for node, _ in edges], return_inverse=True)
        longest = max(map(len, answers))
        parts = (
            [token for _, token in nodes],
            visible.sum(axis=1) - 1,
            visible,
            scored,
            edge_node,
            [token for _, token in edges],
            [path + [len(edges)] * (longest - len(path)) for path in paths],
        )
        return cls(*(torch.as_tensor(part, device=device) for part in parts))

    def mask(self, dtype: torch.dtype) -> Tensor:
        """The tree mask, to be added to attention scores."""
        hidden = torch.finfo(dtype).min
        return torch.zeros_like(self.visible, dtype=dtype).masked_fill(~self.visible, hidden)

    def losses(self, states: Tensor, head: torch.nn.Linear) -> Tensor:
        """V for each context and answer, from the decoder's batch × nodes × width output."""
        states = states[:, self.scored]
        flat = states.flatten(0, 1).split(max(1, LOGITS_AT_ONCE // head.out_features))
        # The loss of a token is the log of the sum over the vocabulary, less its own logit.
        totals = torch.cat([head(piece).float().logsumexp(-1) for piece in flat])
        own = (states[:, self.edge_node].float() * head.weight[self.edge_token].float()).sum(-1)
        if head.bias is not None:
            own = own + head.bias[self.edge_token].float()
        by_edge = (totals.view(len(states), -1)[:, self.edge_node] - own).clamp(min=0)
        return torch.nn.functional.pad(by_edge, (0, 1))[:, self.paths].sum(-1)


def within_budget(count: int, cost: Callable[[int], int], budget: int) -> Iterator[slice]:
    """Split `count` items into runs that cost at most `budget`, or hold one item."""
    start = spent = 0
    for n in range(count):
        if n > start and spent + cost(n) > budget:
            yield slice(start, n)
            start, spent = n, 0
        spent += cost(n)
    yield slice(start, count)


def node_count(answers: Sequence[Tokens]) -> int:
    return len({tuple(answer[:n]) for answer in answers for n in range(1, len(answer))})
