"""The fast scorer for decoder-only VLMs, such as SmolVLM, LLaVA and Qwen-VL."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from logitbank.cache.values import Values
from logitbank.pipeline.data.conversations import asking
from logitbank.pipeline.data.rows import Row, by_frame
from logitbank.pipeline.vlm.answer_spans import AnswerSpans
from logitbank.pipeline.vlm.decoder import Decoder, Decoding
from logitbank.pipeline.vlm.image_encoder import ImageEncoder
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.pipeline.vlm.trie import Prompt, Tokens, split_trie, tree_size, within_budget


class DecoderScorer:
    """A frame is one tree: the image is its trunk, and questions and then answers branch off."""

    def __init__(
        self,
        vlm: LoadedVlm,
        node_budget: int | None = None,
        embeddings: Mapping[str, Values] | None = None,
    ) -> None:
        self.vlm, self.node_budget = vlm, node_budget or vlm.tokens_at_once()
        self._decoder, self._encoder = Decoder(vlm), ImageEncoder(vlm, embeddings)

    def expect(self, rows: Sequence[Row]) -> None:
        self._encoder.expect(rows)

    @torch.inference_mode()
    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        tokenization, frames = self.vlm.tokenization, by_frame(rows)
        tokens = [tokenization.answer_tokens(answer) for answer in answers]
        groups = split_trie(tokens, self.node_budget)
        images = self._encoder.of(rows)
        prompts = [
            [self._decoder.prompt(asking(row, tokenization.prompt), images) for row in frame]
            for frame in frames
        ]
        parts = within_budget(len(frames), lambda n: tree_size(prompts[n]), self.node_budget)
        scored = [
            self._score([p for own in prompts[part] for p in own], tokens, groups) for part in parts
        ]

        place = {row.key: n for n, row in enumerate(row for frame in frames for row in frame)}
        columns = np.argsort([n for group, _ in groups for n in group])
        return torch.cat(scored).cpu().numpy()[[place[row.key] for row in rows]][:, columns]

    def _score(
        self, prompts: list[Prompt], answers: Sequence[Tokens], groups: list[tuple[list[int], int]]
    ) -> Tensor:
        """Prompts × answers, the answers in the order of their groups."""
        decoding = Decoding(self._decoder)
        ends = [decoding.trie.add(prompt) for prompt in prompts]
        decoding.advance()
        tries = [(end, group, nodes) for end in ends for group, nodes in groups]
        losses = []
        for part in within_budget(len(tries), lambda n: tries[n][2], self.node_budget):
            spans = AnswerSpans(trie := decoding.trie.copy())
            for end, group, _ in tries[part]:
                for n in group:
                    spans.add(end, answers[n])
            losses.append(spans.losses(decoding.peek(trie), self._decoder.vocabulary))
        return torch.cat(losses).view(len(prompts), -1)
