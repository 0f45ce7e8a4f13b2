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
from logitbank.pipeline.data.rows import Row, by_frame, pieces
from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.vlm.answer_spans import Vocabulary
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.pipeline.vlm.prefetcher import Prefetcher
from logitbank.pipeline.vlm.t5 import AnswerTrie, Encoded
from logitbank.pipeline.vlm.trie import split_trie

# Attention costs the square of a trie's size, and a split costs a few nodes twice.
TRIE_NODES = 64


class InstructBlipScorer:
    """The vision tower runs once a frame, and the rest once a question, for all its answers."""

    def __init__(
        self,
        vlm: LoadedVlm,
        node_budget: int | None = None,
        embeddings: Mapping[str, Values] | None = None,
    ) -> None:
        self.vlm, self.node_budget = vlm, node_budget or vlm.tokens_at_once()
        self._known = {} if embeddings is None else embeddings
        self._vocabulary = Vocabulary(vlm.model.language_model.lm_head)
        self._prefetcher = Prefetcher(
            lambda image: vlm.processor.image_processor(image, return_tensors="pt"),
            vlm.model.device.type,
        )

    def expect(self, rows: Sequence[Row]) -> None:
        self._prefetcher.expect(row for row in rows if row.image_key not in self._known)

    @torch.inference_mode()
    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        self.expect(rows)
        t5 = self.vlm.model.language_model
        tokens = [self.vlm.tokenization.answer_tokens(answer) for answer in answers]
        groups = split_trie(tokens, min(TRIE_NODES, self.node_budget))
        tries = [AnswerTrie(t5, [tokens[n] for n in group]) for group, _ in groups]
        passes = min(len(rows), -(-len(rows) * TRIE_NODES // self.node_budget))
        patches, losses = self.patches(rows), []
        for part in np.array_split(np.arange(len(rows)), passes):
            encoded = Encoded(t5, *self.embed([rows[n] for n in part], patches))
            by_trie = [t.spans.losses(t.decode(encoded), self._vocabulary) for t in tries]
            losses.append(torch.cat(by_trie, dim=1))
        columns = np.argsort([n for group, _ in groups for n in group])
        return torch.cat(losses).cpu().numpy()[:, columns]

    def patches(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        """The vision tower's output, by image key."""
        model, patches = self.vlm.model, dict[str, Tensor]()
        for key in {row.image_key for row in rows if row.image_key in self._known}:
            known = torch.from_numpy(self._known[key][0, 0])
            patches[key] = send(known, model.device).to(model.dtype)
        unknown = [frame[0] for frame in by_frame(rows) if frame[0].image_key not in patches]
        config = model.config.vision_config
        at_once = max(1, self.node_budget // (config.image_size // config.patch_size) ** 2)
        for frames in pieces(unknown, at_once):
            pixels = torch.cat([self._prefetcher.take(row)["pixel_values"] for row in frames])
            seen = model.vision_model(pixel_values=send(pixels, model.device).to(model.dtype))
            patches.update(zip([r.image_key for r in frames], seen.last_hidden_state, strict=True))
        return patches

    def embed(self, rows: Sequence[Row], patches: dict[str, Tensor]) -> tuple[Tensor, list[int]]:
        """What T5's encoder reads, padded, and each row's length. The queries come first."""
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
        seen = torch.stack([patches[key] for key in frames])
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
