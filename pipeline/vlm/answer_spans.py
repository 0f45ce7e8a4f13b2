"""V of answers that lie in a trie. The vocabulary is projected only where a token is scored."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.runtime.onednn import packed, product, suits_onednn
from logitbank.pipeline.vlm.trie import Tokens, Trie

# On a CPU, few enough that their logits stay in its cache.
TOKENS_AT_ONCE = {"cpu": 1024, "cuda": 16384}


class Vocabulary:
    """The loss of a token is the log of a sum over the vocabulary, less the token's own logit."""

    def __init__(self, head: nn.Linear) -> None:
        self._head = head

    def log_totals(self, states: Tensor) -> Tensor:
        if states.requires_grad:
            return self._head(states).float().logsumexp(-1)
        multiply = product if suits_onednn(states) else linear
        totals = []
        for weight, bias in self._pieces:
            logits = multiply(states, weight, bias).float()
            top = logits.amax(-1, keepdim=True)
            totals.append(logits.sub_(top).exp_().sum(-1).log_() + top[..., 0])
        return torch.stack(totals).logsumexp(0)

    def logits(self, states: Tensor, tokens: Tensor) -> Tensor:
        own = (states.float() * self._head.weight[tokens].float()).sum(-1)
        if self._head.bias is not None:
            own = own + self._head.bias[tokens].float()
        # Rounded as it is in the total, or a certain token would not have a loss of zero.
        return own.to(states.dtype).float()

    def losses(self, states: Tensor, tokens: Tensor) -> Tensor:
        return self.log_totals(states) - self.logits(states, tokens)

    @cached_property
    def _pieces(self) -> list[tuple[Tensor, Tensor | None]]:
        weight, bias = self._head.weight, self._head.bias
        size = TOKENS_AT_ONCE[weight.device.type]
        return [
            (
                packed(weight[n : n + size]) if suits_onednn(weight) else weight[n : n + size],
                None if bias is None else bias[n : n + size],
            )
            for n in range(0, len(weight), size)
        ]


class AnswerSpans:
    """An edge is a node, and a token whose loss after it is needed. A span is an answer's edges."""

    def __init__(self, trie: Trie) -> None:
        self._trie = trie
        self._edges: dict[tuple[int, int], int] = {}
        self._spans: list[list[int]] = []

    def add(self, after: int, answer: Tokens) -> None:
        nodes = [after]
        for token in answer[:-1]:
            nodes.append(self._trie.add([token], nodes[-1]))
        edges = zip(nodes, answer, strict=True)
        self._spans.append([self._edges.setdefault(edge, len(self._edges)) for edge in edges])

    def losses(self, states: Tensor, vocabulary: Vocabulary) -> Tensor:
        """Each answer's V, from the decoder's output: nodes × width, or a batch of those."""
        edges = np.array(list(self._edges)).T.copy()
        longest, nothing = max(map(len, self._spans)), len(self._edges)
        padded = [span + [nothing] * (longest - len(span)) for span in self._spans]
        parts = (*edges, *np.unique(edges[0], return_inverse=True), padded)
        nodes, tokens, scored, place, spans = (send(part, states.device) for part in parts)
        totals = vocabulary.log_totals(states.index_select(-2, scored))
        own = vocabulary.logits(states.index_select(-2, nodes), tokens)
        by_edge = (totals.index_select(-1, place) - own).clamp(min=0)
        return pad(by_edge, (0, 1))[..., spans].sum(-1)
