"""The fast scorer for InstructBLIP with Flan-T5."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from logitbank.cache.batch import Values
from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.images import load_image
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.teachers.loaded import LoadedVlm
from logitbank.pipeline.teachers.trie import Trie, within_budget


class InstructBlipScorer:
    """The vision tower runs once a frame, and the rest once a question, for all its answers."""

    def __init__(self, vlm: LoadedVlm, node_budget: int = 512) -> None:
        self.vlm, self.node_budget = vlm, node_budget

    @torch.inference_mode()
    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        t5 = self.vlm.model.language_model
        tokens = [self.vlm.wording.answer_tokens(answer) for answer in answers]
        encoded, present = self._encode(rows)
        start = [[t5.config.decoder_start_token_id]]
        losses = []
        for part in within_budget(len(tokens), lambda n: len(tokens[n]) - 1, self.node_budget):
            trie = Trie.of(start, tokens[part], encoded.device)
            losses.append(trie.losses(_decode(t5, trie, encoded, present), t5.lm_head))
        return np.asarray(torch.cat(losses, dim=1).cpu())

    def _encode(self, rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
        """The T5 encoder's output for each row, and which of its positions are not padding."""
        model, processor = self.vlm.model, self.vlm.processor
        prompts = [self.vlm.wording.prompt_text(row.question) for row in rows]
        # On the left, padding would shift the Q-Former's positions and part T5's from the image.
        options = {"padding": True, "padding_side": "right", "return_tensors": "pt"}
        asked = processor.qformer_tokenizer(prompts, **options).to(model.device)
        text = processor.tokenizer(prompts, **options).to(model.device)
        if asked.input_ids.shape[1] > (most := model.config.qformer_config.max_position_embeddings):
            longest = max(prompts, key=len)
            raise LogitbankError(f"InstructBLIP reads {most} tokens. Shorten {longest[:80]!r}…")

        frames = {row.image_key: row for row in rows}
        images = processor.image_processor([*map(load_image, frames.values())], return_tensors="pt")
        seen = model.vision_model(pixel_values=images.pixel_values.to(model.device, model.dtype))
        place = {key: n for n, key in enumerate(frames)}
        patches = seen.last_hidden_state[[place[row.image_key] for row in rows]]

        queries = model.query_tokens.shape[1]
        fused = model.qformer(
            input_ids=asked.input_ids,
            attention_mask=pad(asked.attention_mask, (queries, 0), value=1),
            query_embeds=model.query_tokens.expand(len(rows), -1, -1),
            encoder_hidden_states=patches,
        ).last_hidden_state[:, :queries]
        words = model.language_model.get_input_embeddings()(text.input_ids)
        present = pad(text.attention_mask, (queries, 0), value=1)
        encoded = model.language_model.encoder(
            inputs_embeds=torch.cat([model.language_projection(fused).to(words.dtype), words], 1),
            attention_mask=present,
        )
        return encoded.last_hidden_state, present.bool()


def _decode(t5: Any, trie: Trie, encoded: Tensor, present: Tensor) -> Tensor:
    """T5's decoder over a tree. Its own forward takes positions from the order of the tokens."""
    blocks, longest = t5.decoder.block, trie.paths.shape[1]
    by_distance = blocks[0].layer[0].SelfAttention.compute_bias(longest, longest)
    bias = by_distance[:, :, trie.depth[:, None], trie.depth] + trie.mask(by_distance.dtype)
    # One row until the first cross-attention, as nothing before it depends on the question.
    states = t5.decoder.embed_tokens(trie.tokens)[None]
    for block in blocks:
        own, cross, feed_forward = block.layer
        normed = own.layer_norm(states)
        states = states + _attend(own.SelfAttention, normed, normed, bias)
        normed = cross.layer_norm(states)
        states = states + _attend(cross.EncDecAttention, normed, encoded, present[:, None, None])
        states = feed_forward(states)
    states = t5.decoder.final_layer_norm(states)
    return states * t5.config.d_model**-0.5 if t5.config.scale_decoder_outputs else states


def _attend(attention: Any, states: Tensor, memory: Tensor, mask: Tensor) -> Tensor:
    queries, keys, values = (
        projected.unflatten(-1, (attention.n_heads, -1)).transpose(1, 2)
        for projected in (attention.q(states), attention.k(memory), attention.v(memory))
    )
    queries = queries.expand(len(keys), -1, -1, -1)
    mixed = scaled_dot_product_attention(queries, keys, values, mask, scale=1.0)
    return attention.o(mixed.transpose(1, 2).flatten(2))
