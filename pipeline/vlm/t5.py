"""T5 over rows without padding, and over a trie. Its own forward can do neither."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.vlm.answer_spans import AnswerSpans
from logitbank.pipeline.vlm.tree_attention import AttentionBlock, in_blocks
from logitbank.pipeline.vlm.trie import Tokens, Trie


class Encoded:
    """Rows through the encoder, and each decoder layer's keys and values of them."""

    def __init__(self, t5: Any, padded: Tensor, lengths: Sequence[int]) -> None:
        present = np.arange(padded.shape[1]) < np.array(lengths)[:, None]
        # Only attention needs the rows side by side. Everything else runs on the real tokens.
        real = send(np.flatnonzero(present), padded.device)
        self._index = send((present.cumsum() - 1).reshape(present.shape), padded.device)
        absent = send(~present, padded.device)[:, None, None]
        self.mask = padded.new_zeros(absent.shape).masked_fill(absent, -torch.inf)

        blocks, longest = t5.encoder.block, padded.shape[1]
        by_distance = blocks[0].layer[0].SelfAttention.compute_bias(longest, longest)
        bias = (by_distance + self.mask).contiguous()
        states = padded.flatten(0, 1).index_select(0, real)
        for block in blocks:
            own, feed_forward = block.layer
            normed, attention = own.layer_norm(states), own.SelfAttention
            queries, keys, values = self._by_row(attention, normed, "qkv")
            mixed = _mixed(queries, keys, values, bias).flatten(0, 1).index_select(0, real)
            states = feed_forward(states + attention.o(mixed))
        self._states = states = t5.encoder.final_layer_norm(states)
        crossing = [block.layer[1].EncDecAttention for block in t5.decoder.block]
        self.memory = [self._by_row(attention, states, "kv") for attention in crossing]

    def first_states(self, count: int) -> Tensor:
        """Rows × count × width: the encoder's last hidden states at each row's first positions."""
        return self._states[self._index[:, :count]]

    def _by_row(self, attention: Any, states: Tensor, layers: str) -> list[Tensor]:
        return [in_blocks(_heads(attention, name, states), self._index) for name in layers]


class AnswerTrie:
    def __init__(self, t5: Any, answers: Sequence[Tokens]) -> None:
        trie, block, device = Trie(), AttentionBlock(), t5.device
        self._t5, self.spans = t5, AnswerSpans(trie)
        start = trie.add([t5.config.decoder_start_token_id])
        for answer in answers:
            self.spans.add(start, answer)
        for node in range(len(trie)):
            block.add(node, node, trie.parents)
        self._tokens, depth = send(trie.tokens, device), send(trie.positions, device)
        longest = max(trie.positions) + 1
        by_distance = t5.decoder.block[0].layer[0].SelfAttention.compute_bias(longest, longest)
        unseen = send(~block.visible(len(trie), len(trie)), device)
        bias = by_distance[:, :, depth[:, None], depth].masked_fill(unseen, -torch.inf)
        self._bias = bias.contiguous()

    def decode(self, rows: Encoded) -> Tensor:
        """Rows × nodes × width, as the vocabulary's head takes them."""
        states, config = self.last_states(rows), self._t5.config
        return states * config.d_model**-0.5 if config.scale_decoder_outputs else states

    def last_states(self, rows: Encoded) -> Tensor:
        """Rows × nodes × width: the decoder's last hidden states."""
        decoder = self._t5.decoder
        # One row until the first cross-attention, as nothing before it depends on the question.
        states = decoder.embed_tokens(self._tokens)[None]
        for block, memory in zip(decoder.block, rows.memory, strict=True):
            own, cross, feed_forward = block.layer
            normed, attention = own.layer_norm(states), own.SelfAttention
            queries, keys, values = (_heads(attention, n, normed).transpose(1, 2) for n in "qkv")
            states = states + attention.o(_mixed(queries, keys, values, self._bias))
            normed, attention = cross.layer_norm(states), cross.EncDecAttention
            keys, values = memory
            queries = _heads(attention, "q", normed).transpose(1, 2).expand(len(keys), -1, -1, -1)
            states = feed_forward(states + attention.o(_mixed(queries, keys, values, rows.mask)))
        return decoder.final_layer_norm(states)


def _heads(attention: Any, layer: str, states: Tensor) -> Tensor:
    return getattr(attention, layer)(states).unflatten(-1, (attention.n_heads, -1))


def _mixed(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    mixed = scaled_dot_product_attention(queries, keys, values, bias, scale=1.0)
    return mixed.transpose(1, 2).flatten(2)
