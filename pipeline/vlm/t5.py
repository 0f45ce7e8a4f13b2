"""T5 over rows without padding, and over a trie. The stock forward pass can do neither."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from logitbank.cache.values import Positions
from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.vlm.answer_spans import Vocabulary
from logitbank.pipeline.vlm.trie import Trie
from logitbank.pipeline.vlm.trie_pass import TreeAttention, in_blocks


class Encoded:
    """The encoder's output for some rows, and each decoder layer's keys and values of it."""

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
            self_attention, feed_forward = block.layer
            normed, attention = self_attention.layer_norm(states), self_attention.SelfAttention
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
        return [in_blocks(_projected(attention, name, states), self._index) for name in layers]


class T5Decoder:
    """T5's decoder, over a trie whose root number n starts the answers to row n of `encoded`."""

    def __init__(self, t5: Any, encoded: Encoded) -> None:
        self._t5, self._encoded = t5, encoded
        self.no_states = t5.decoder.embed_tokens.weight[:0]

    def new_trie(self) -> Trie:
        trie = Trie()
        for _ in range(len(self._encoded.mask)):
            trie.plant(self._t5.config.decoder_start_token_id)
        return trie

    def run(self, trie: Trie, start: int, tree: TreeAttention) -> Tensor:
        decoder, device = self._t5.decoder, self.no_states.device
        longest = max(trie.positions) + 1
        bias = decoder.block[0].layer[0].SelfAttention.compute_bias(longest, longest)
        tree.add_bias(bias[0, :, :, 0])
        rows, by_row, by_node = _side_by_side(trie.roots(start))
        asking, real = send(by_row, device), send(by_node, device)
        states = decoder.embed_tokens(send(trie.tokens[start:], device))
        for n, (block, memory) in enumerate(zip(decoder.block, self._encoded.memory, strict=True)):
            self_attention, cross, feed_forward = block.layer
            normed, attention = self_attention.layer_norm(states), self_attention.SelfAttention
            query, key, value = (
                _projected(attention, part, normed).transpose(0, 1) for part in "qkv"
            )
            states = states + attention.o(tree.attend(n, query, key, value, 1.0).flatten(1))
            normed, attention = cross.layer_norm(states), cross.EncDecAttention
            queries = in_blocks(_projected(attention, "q", normed), asking)
            mixed = _mixed(queries, memory[0][rows], memory[1][rows], self._encoded.mask[rows])
            states = feed_forward(states + attention.o(mixed.flatten(0, 1).index_select(0, real)))
        return decoder.final_layer_norm(states)


def t5_vocabulary(t5: Any) -> Vocabulary:
    return Vocabulary(t5.lm_head, t5.config.d_model**-0.5 if t5.config.scale_decoder_outputs else 1)


def _side_by_side(rows: Positions) -> tuple[slice, Positions, Positions]:
    """From each node's row: the range of rows, their nodes padded, and each node's place there."""
    first = rows.min()
    counts = np.bincount(rows - first)
    present = np.arange(counts.max()) < counts[:, None]
    order, by_row = np.argsort(rows, kind="stable"), np.zeros(present.shape, np.intp)
    by_row[present] = order
    return slice(first, first + len(counts)), by_row, np.flatnonzero(present)[order.argsort()]


def _projected(attention: Any, layer: str, states: Tensor) -> Tensor:
    """Tokens × attention heads × width, through the layer `q`, `k` or `v`."""
    return getattr(attention, layer)(states).unflatten(-1, (attention.n_heads, -1))


def _mixed(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    mixed = scaled_dot_product_attention(queries, keys, values, bias, scale=1.0)
    return mixed.transpose(1, 2).flatten(2)
