"""The fast scorer for InstructBLIP with Flan-T5."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from logitbank.cache.errors import LogitbankError
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.teachers.trie_scorer import Prompted, TrieScorer
from logitbank.pipeline.vlm.decoding import Decoding
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.pipeline.vlm.t5 import Encoded, T5Decoder, t5_vocabulary
from logitbank.pipeline.vlm.vision_tower import ImageEmbeddings

# About as many tokens as the encoder reads for a row: the queries, and the prompt.
ROW_TOKENS = 64


class InstructBlipScorer(TrieScorer):
    """The vision tower runs once a frame, and the rest once a question, for all its answers."""

    def __init__(
        self,
        vlm: LoadedVlm,
        node_budget: int | None = None,
        embeddings: Mapping[str, Values] | None = None,
    ) -> None:
        super().__init__(vlm, node_budget, embeddings)
        self._t5 = vlm.model.language_model
        self.vocabulary = t5_vocabulary(self._t5)

    def prompted(self, rows: Sequence[Row]) -> Iterator[Prompted]:
        for places, embedded, lengths in self.embedded(rows):
            decoding = Decoding(T5Decoder(self._t5, Encoded(self._t5, embedded, lengths)))
            decoding.advance()
            yield Prompted(decoding, {place: root for root, place in enumerate(places)})

    def embedded(self, rows: Sequence[Row]) -> Iterator[tuple[list[int], Tensor, list[int]]]:
        """For some rows at a time: their places, what T5's encoder reads, and its lengths."""
        images = self.encoder.of(rows)
        passes = min(len(rows), -(-len(rows) * ROW_TOKENS // self.node_budget))
        for places in np.array_split(np.arange(len(rows)), passes):
            yield places.tolist(), *self._embed([rows[n] for n in places], images)

    def _embed(
        self, rows: Sequence[Row], images: Mapping[str, ImageEmbeddings]
    ) -> tuple[Tensor, list[int]]:
        """The queries come first, and the padding last."""
        model, processor, device = self.vlm.model, self.vlm.processor, self.vlm.model.device
        prompts = [self.vlm.tokenization.prompt_text(row.question) for row in rows]
        # On the left, padding would shift the Q-Former's positions and part T5's from the image.
        options = {"padding": True, "padding_side": "right", "return_tensors": "pt"}
        asked = processor.qformer_tokenizer(prompts, **options)
        text = processor.tokenizer(prompts, **options)
        if asked.input_ids.shape[1] > (most := model.config.qformer_config.max_position_embeddings):
            longest = max(prompts, key=len)
            raise LogitbankError(f"InstructBLIP reads {most} tokens. Shorten {longest[:80]!r}…")

        queries = model.query_tokens.shape[1]
        present = pad(asked.attention_mask, (queries, 0), value=1)[:, None, None].to(model.dtype)
        frames, frame_of_row = np.unique([row.image_key for row in rows], return_inverse=True)
        seen = torch.stack([images[key].embeddings[0, 0] for key in frames]).to(model.dtype)
        with _projected_once(model.qformer, seen, send(frame_of_row, device)):
            fused = model.qformer(
                input_ids=send(asked.input_ids, device),
                # Ready to be added: transformers would wait for the GPU to look into any other.
                attention_mask=send(present.log(), device),
                query_embeds=model.query_tokens.expand(len(rows), -1, -1),
                encoder_hidden_states=seen[:1].expand(len(rows), -1, -1),  # only for its shape
            ).last_hidden_state[:, :queries]
        words = model.language_model.get_input_embeddings()(send(text.input_ids, device))
        embedded = torch.cat([model.language_projection(fused).to(words.dtype), words], 1)
        return embedded, (queries + text.attention_mask.sum(1)).tolist()


@contextmanager
def _projected_once(qformer: Any, frames: Tensor, frame_of_row: Tensor) -> Iterator[None]:
    """The Q-Former's keys and values are made once a frame, and handed out to the frame's rows."""
    with ExitStack() as hooks:
        for name, layer in qformer.named_modules():
            if name.endswith(("crossattention.attention.key", "crossattention.attention.value")):
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_: frames))
                hooks.enter_context(layer.register_forward_hook(lambda *io: io[2][frame_of_row]))
        yield
