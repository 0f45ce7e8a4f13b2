"""BLIP's question encoder over rows without padding, and its answer decoder over a trie.

The stock cross-attention drops its mask, so in a padded batch an answer attends to the padding of
its question. Here every row gets what it would get alone.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from logitbank.cache.values import Positions
from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.vlm.encoder_decoder import (
    CrossAttention,
    KeysAndValues,
    RowsDecoder,
    Unpadded,
)
from logitbank.pipeline.vlm.trie import Tokens
from logitbank.pipeline.vlm.trie_pass import TreeAttention


def read_questions(
    encoder: Any, questions: Sequence[Tokens], frames: Tensor, frame_of_row: Positions
) -> tuple[Unpadded, Tensor]:
    """The rows, and the encoder's last state at each of their tokens.

    `frames` is images × patches × features. A layer makes its keys and values of an image once.
    """
    lengths = [len(question) for question in questions]
    rows = Unpadded(lengths, frames)
    cross = CrossAttention(np.repeat(frame_of_row, lengths), frames.device)
    words = encoder.embeddings.word_embeddings(send(list(chain(*questions)), frames.device))
    states = _placed(encoder, words, [n for length in lengths for n in range(length)])
    for layer in encoder.encoder.layer:
        mixed = rows.attend(_projected(layer.attention, states), rows.mask, _scale(layer))
        seen = [part.transpose(1, 2) for part in _keys_and_values(layer.crossattention, frames)]
        states = _rest_of(layer, states, mixed, cross, seen)
    return rows, states


class BlipDecoder(RowsDecoder):
    """BLIP's decoder. Each layer makes its keys and values of a question once."""

    def __init__(self, model: Any, rows: Unpadded, encoded: Tensor) -> None:
        self._bert, self._head = model.text_decoder.bert, model.text_decoder.cls.predictions
        super().__init__(rows, self._bert.embeddings.word_embeddings, model.decoder_start_token_id)
        layers = self._bert.encoder.layer
        self._memory = [rows.by_row(_keys_and_values(n.crossattention, encoded)) for n in layers]

    def decode(
        self, words: Tensor, positions: list[int], tree: TreeAttention, cross: CrossAttention
    ) -> Tensor:
        states = _placed(self._bert, words, positions)
        for n, layer in enumerate(self._bert.encoder.layer):
            query, key, value = _projected(layer.attention, states)
            mixed = tree.attend(n, query, key, value, _scale(layer)).flatten(1)
            states = _rest_of(layer, states, mixed, cross, self._memory[n])
        return self._head.transform(states)


def _placed(bert: Any, words: Tensor, positions: list[int]) -> Tensor:
    """The first layer's input, from the tokens' embeddings and their positions."""
    places = bert.embeddings.position_embeddings(send(positions, words.device))
    return bert.embeddings.LayerNorm(words + places)


def _rest_of(
    layer: Any, states: Tensor, mixed: Tensor, cross: CrossAttention, memory: KeysAndValues
) -> Tensor:
    """A layer's output, from its input and what its self-attention has `mixed` of that."""
    states, crossing = layer.attention.output(mixed, states), layer.crossattention
    queries = _by_head(crossing, crossing.self.query(states))
    states = crossing.output(cross.attend(queries, memory, _scale(layer)), states)
    return layer.output(layer.intermediate(states), states)


def _projected(attention: Any, states: Tensor) -> list[Tensor]:
    """The queries, keys and values."""
    return [_by_head(attention, attention.self.query(states)), *_keys_and_values(attention, states)]


def _keys_and_values(attention: Any, states: Tensor) -> list[Tensor]:
    return [_by_head(attention, of(states)) for of in (attention.self.key, attention.self.value)]


def _by_head(attention: Any, states: Tensor) -> Tensor:
    return states.unflatten(-1, (attention.self.num_attention_heads, -1))


def _scale(layer: Any) -> float:
    return layer.attention.self.attention_head_size**-0.5
