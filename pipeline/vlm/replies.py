"""A VLM's likeliest replies: many at once in a trie, or one by one with `generate`."""

from collections.abc import Sequence
from typing import Any

import torch

from logitbank.cache.errors import LogitbankError
from logitbank.cache.values import Reply
from logitbank.pipeline.data.conversations import Turn, images_in
from logitbank.pipeline.data.images.stills import load_image
from logitbank.pipeline.runtime.device import send, within_memory
from logitbank.pipeline.vlm.decoder import Decoder
from logitbank.pipeline.vlm.images import ImageEncoder
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.pipeline.vlm.trie import Prompt, Trie, within_budget
from logitbank.pipeline.vlm.trie_pass import Decoding

# A step adds one token to each reply, so it takes many replies to fill a pass.
FEWEST_TOKENS = 4096


class TrieGenerator:
    """Writes many replies in one trie, so an image is run once for all the questions about it."""

    def __init__(self, vlm: LoadedVlm, encoder: ImageEncoder) -> None:
        self.vlm, self._encoder, self._decoder = vlm, encoder, Decoder(vlm)

    @torch.inference_mode()
    @within_memory("Use the precision bfloat16, a smaller model or fewer `image_tokens`.")
    def reply(self, histories: Sequence[Sequence[Turn]], most_tokens: int) -> list[Reply]:
        images = self._encoder.of(row for turns in histories for row in images_in(turns))
        prompts = [self._decoder.prompt(turns, images) for turns in histories]
        trie, sizes = Trie(), [0]
        for prompt in prompts:
            trie.add(prompt)
            sizes.append(len(trie))
        budget = max(FEWEST_TOKENS, self.vlm.tokens_at_once())
        parts = within_budget(
            len(histories), lambda n: sizes[n + 1] - sizes[n] + most_tokens, budget
        )
        return [reply for part in parts for reply in self._write(prompts[part], most_tokens)]

    def _write(self, prompts: Sequence[Prompt], most_tokens: int) -> list[Reply]:
        decoding, output_layer = Decoding(self._decoder), self.vlm.model.get_output_embeddings()
        ends = {n: decoding.trie.add(prompt) for n, prompt in enumerate(prompts)}
        written: list[list[int]] = [[] for _ in prompts]
        while ends:
            states = decoding.advance()
            last = states[send(list(ends.values()), states.device)]
            chosen = output_layer(last).argmax(-1).tolist()
            for n, token in zip(list(ends), chosen, strict=True):
                written[n].append(token)
                if token in self.vlm.tokenization.ends or len(written[n]) == most_tokens:
                    del ends[n]
                else:
                    ends[n] = decoding.trie.add([token], ends[n])
        return [_decoded(self.vlm, tokens) for tokens in written]


class PlainGenerator:
    """Writes one reply at a time with any model's `generate`, which is given `options`."""

    def __init__(self, vlm: LoadedVlm, **options: Any) -> None:
        self.vlm = vlm
        self._options = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, **options}
        if not vlm.tokenization.is_blip_vqa:
            self._options["eos_token_id"] = sorted(vlm.tokenization.ends)

    @torch.inference_mode()
    def reply(self, histories: Sequence[Sequence[Turn]], most_tokens: int) -> list[Reply]:
        replies = []
        for inputs in map(self._inputs, histories):
            model, asked = self.vlm.model, inputs["input_ids"][0].tolist()
            written = model.generate(**inputs, max_new_tokens=most_tokens, **self._options)
            tokens = written[0].tolist()
            repeats = tokens[: len(asked)] == asked
            replies.append(_decoded(self.vlm, tokens[len(asked) :] if repeats else tokens))
        return replies

    def _inputs(self, turns: Sequence[Turn]) -> dict[str, Any]:
        tokenization, images = self.vlm.tokenization, [load_image(row) for row in images_in(turns)]
        if tokenization.chats:
            return dict(
                self.vlm.processed([images] if images else None, tokenization.chat_text(turns))
            )
        if len(images) != 1:
            raise LogitbankError("A model with no chat template takes exactly one image.")
        text = tokenization.plain(" ".join(turn.text for turn in turns))
        inputs = dict(self.vlm.with_image(images[0], text))
        closed = inputs["input_ids"][0, -1] == tokenization.tokenizer.sep_token_id
        if closed and not (tokenization.has_encoder or tokenization.is_blip_vqa):
            # BERT's tokenizer closes the prompt with the token that ends a reply.
            inputs.pop("token_type_ids", None)
            for name in ("input_ids", "attention_mask"):
                inputs[name] = inputs[name][:, :-1]
        return inputs


def _decoded(vlm: LoadedVlm, tokens: list[int]) -> Reply:
    ended = tokens[-1] in vlm.tokenization.ends
    text = vlm.tokenization.tokenizer.decode(
        tokens[:-1] if ended else tokens, skip_special_tokens=True
    )
    return Reply(text.strip(), ended)
