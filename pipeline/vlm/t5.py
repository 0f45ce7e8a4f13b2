"""T5 over rows without padding, and over a trie. The stock forward pass can do neither."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from logitbank.pipeline.vlm.answer_spans import Vocabulary
from logitbank.pipeline.vlm.encoder_decoder import CrossAttention, RowsDecoder, Unpadded
from logitbank.pipeline.vlm.trie_pass import TreeAttention


def encode(t5: Any, padded: Tensor, lengths: Sequence[int]) -> tuple[Unpadded, Tensor]:
    """The rows, and the encoder's last state at each of their tokens."""
    rows, blocks, longest = Unpadded(lengths, padded), t5.encoder.block, padded.shape[1]
    by_distance = blocks[0].layer[0].SelfAttention.compute_bias(longest, longest)
    bias, states = (by_distance + rows.mask).contiguous(), rows.real(padded)
    for block in blocks:
        self_attention, feed_forward = block.layer
        normed, attention = self_attention.layer_norm(states), self_attention.SelfAttention
        mixed = rows.attend(_projected(attention, "qkv", normed), bias, 1.0)
        states = feed_forward(states + attention.o(mixed))
    return rows, t5.encoder.final_layer_norm(states)


class T5Decoder(RowsDecoder):
    """T5's decoder. Each layer makes its keys and values of the encoder's output once."""

    def __init__(self, t5: Any, rows: Unpadded, encoded: Tensor) -> None:
        super().__init__(rows, t5.decoder.embed_tokens, t5.config.decoder_start_token_id)
        self._decoder = t5.decoder
        crossing = [block.layer[1].EncDecAttention for block in t5.decoder.block]
        self._memory = [rows.by_row(_projected(a, "kv", encoded)) for a in crossing]

    def decode(
        self, words: Tensor, positions: list[int], tree: TreeAttention, cross: CrossAttention
    ) -> Tensor:
        blocks, longest, states = self._decoder.block, max(positions) + 1, words
        tree.add_bias(blocks[0].layer[0].SelfAttention.compute_bias(longest, longest)[0, :, :, 0])
        for n, (block, memory) in enumerate(zip(blocks, self._memory, strict=True)):
            self_attention, crossing, feed_forward = block.layer
            normed, attention = self_attention.layer_norm(states), self_attention.SelfAttention
            query, key, value = _projected(attention, "qkv", normed)
            states = states + attention.o(tree.attend(n, query, key, value, 1.0).flatten(1))
            normed, attention = crossing.layer_norm(states), crossing.EncDecAttention
            (queries,) = _projected(attention, "q", normed)
            states = feed_forward(states + attention.o(cross.attend(queries, memory, 1.0)))
        return self._decoder.final_layer_norm(states)


def t5_vocabulary(t5: Any, precision: str) -> Vocabulary:
    scale = t5.config.d_model**-0.5 if t5.config.scale_decoder_outputs else 1
    return Vocabulary(t5.lm_head, scale, precision)


def _projected(attention: Any, layers: str, states: Tensor) -> list[Tensor]:
    """Tokens × attention heads × width, through each of the layers `q`, `k` and `v` named."""
    return [getattr(attention, n)(states).unflatten(-1, (attention.n_heads, -1)) for n in layers]
