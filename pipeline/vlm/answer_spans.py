"""V of answers that lie in a trie. The vocabulary is projected only where a token is scored."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.runtime.engine import Engine, engine_for, example_of, suits_engine
from logitbank.pipeline.runtime.kernels import mixed_product, packed, quick_linear, suits_onednn
from logitbank.pipeline.vlm.trie import Tokens, Trie

# The vocabulary's tokens in one product. On a CPU, few enough that their logits stay in its cache.
TOKENS_AT_ONCE = {"cpu": 1024, "cuda": 16384}
# Each edge takes a copy of its state, and of its token's weights.
EDGES_AT_ONCE = 8192


class Vocabulary:
    """Gives a token's loss: the log of a sum over the vocabulary, less the token's logit."""

    def __init__(
        self, output_layer: nn.Linear, scale: float = 1, precision: str = "float32"
    ) -> None:
        """The states are multiplied by `scale` before the output layer takes them."""
        self._output_layer, self._scale = output_layer, scale
        # PyTorch's CPU kernel would round the logits themselves, so with it they stay in float32.
        gives_float32 = output_layer.weight.is_cuda or suits_engine(output_layer)
        self._is_mixed = precision == "mixed" and gives_float32

    def losses(self, states: Tensor, tokens: Tensor) -> Tensor:
        """The loss of each token, after the state at the same index."""
        states = states * self._scale
        return self._log_totals(states) - self._logits(states, tokens)

    def after_nodes(self, states: Tensor, edges: Sequence[tuple[int, int]]) -> Tensor:
        """The loss of each edge: a node among the `states`, and a token that follows it."""
        nodes, tokens = np.array(edges).T.copy()
        parts = (*np.unique(nodes, return_inverse=True), tokens)
        scored, place, following = (send(part, states.device) for part in parts)
        states = states.index_select(0, scored) * self._scale
        some = zip(place.split(EDGES_AT_ONCE), following.split(EDGES_AT_ONCE), strict=True)
        logits = torch.cat([self._logits(states.index_select(0, n), token) for n, token in some])
        return (self._log_totals(states).index_select(0, place) - logits).clamp(min=0)

    def _log_totals(self, states: Tensor) -> Tensor:
        if states.requires_grad:
            return self._output_layer(states).float().logsumexp(-1)
        if self._engine:
            return self._engine(states.flatten(0, -2))[0].view(states.shape[:-1])
        multiply, totals = mixed_product if self._is_mixed else quick_linear, []
        for weight, bias in self._pieces:
            logits = multiply(states, weight, bias).float()
            top = logits.amax(-1, keepdim=True)
            totals.append(logits.sub_(top).exp_().sum(-1).log_() + top[..., 0])
        return torch.stack(totals).logsumexp(0)

    def _logits(self, states: Tensor, tokens: Tensor) -> Tensor:
        """Each is rounded as it is in the total, or a certain token's loss would not be zero."""
        weights = self._rounded(self._output_layer.weight[tokens])
        logits = (self._rounded(states).float() * weights.float()).sum(-1)
        if self._output_layer.bias is not None:
            logits = logits + self._output_layer.bias[tokens].float()
        return logits.to(states.dtype).float()

    def _rounded(self, values: Tensor) -> Tensor:
        return values.bfloat16() if self._is_mixed else values

    @cached_property
    def _engine(self) -> Engine | None:
        if not self._is_mixed:
            return None
        width = self._output_layer.in_features
        return engine_for(_LogTotals(self._output_layer), lambda n: [example_of(n, width)], "mixed")

    @cached_property
    def _pieces(self) -> list[tuple[Tensor, Tensor | None]]:
        weight, bias = self._rounded(self._output_layer.weight), self._output_layer.bias
        size = TOKENS_AT_ONCE[weight.device.type]
        return [
            (
                packed(weight[n : n + size]) if suits_onednn(weight) else weight[n : n + size],
                None if bias is None else bias[n : n + size],
            )
            for n in range(0, len(weight), size)
        ]


class _LogTotals(nn.Module):
    """The log of each state's sum over the vocabulary, for the engine."""

    def __init__(self, output_layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = output_layer.weight, output_layer.bias

    def forward(self, states: Tensor) -> Tensor:
        size, totals = TOKENS_AT_ONCE["cpu"], []
        for n in range(0, int(self.weight.shape[0]), size):
            bias = None if self.bias is None else self.bias[n : n + size]
            totals.append(linear(states, self.weight[n : n + size], bias).logsumexp(-1))
        return torch.stack(totals).logsumexp(0)


class AnswerSpans:
    """Answers that are added to a trie, and the losses that make up each one's V.

    An edge is a node, and a token whose loss after it is needed. A span is an answer's edges.
    """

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
        """Each answer's V, from the last hidden state of each node."""
        longest, nothing = max(map(len, self._spans)), len(self._edges)
        padded = [span + [nothing] * (longest - len(span)) for span in self._spans]
        by_edge = vocabulary.after_nodes(states, list(self._edges))
        return pad(by_edge, (0, 1))[send(padded, states.device)].sum(-1)
