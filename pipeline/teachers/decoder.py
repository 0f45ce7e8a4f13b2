"""The fast scorer for decoder-only VLMs, such as SmolVLM and LLaVA."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from logitbank.cache.batch import Values
from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.images import load_image
from logitbank.pipeline.data.rows import Row, by_frame
from logitbank.pipeline.teachers.loaded import LoadedVlm
from logitbank.pipeline.teachers.trie import Tokens, Trie, node_count, within_budget


class DecoderScorer:
    """A frame is one tree: the image is its trunk, and questions and then answers branch off."""

    def __init__(self, vlm: LoadedVlm, node_budget: int = 768) -> None:
        self.vlm, self.node_budget = vlm, node_budget
        self._placeholder = vlm.model.config.image_token_id

    @torch.inference_mode()
    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        tokens = [self.vlm.wording.answer_tokens(answer) for answer in answers]
        losses: dict[str, Values] = {}
        for frame in by_frame(rows):
            trunk, image = self._see(frame[0])
            questions = [self._after_image(row.question) for row in frame]
            parts = within_budget(len(tokens), lambda n: len(tokens[n]) - 1, self.node_budget)
            scored = torch.cat([self._score(trunk, image, questions, tokens[p]) for p in parts], 1)
            losses.update(zip([row.key for row in frame], scored.cpu().numpy(), strict=True))
        return np.stack([losses[row.key] for row in rows])

    def _see(self, row: Row) -> tuple[list[int], Tensor]:
        """The tokens that all the frame's prompts start with, and the image's embeddings."""
        inputs = self.vlm.inputs(load_image(row), row.question)
        prompt, rest = inputs.pop("input_ids")[0].tolist(), self._after_image(row.question)
        trunk = prompt[: -len(rest)]
        if trunk + rest != prompt or self._placeholder not in trunk:
            raise LogitbankError("The teacher's chat template must put the image before the text.")
        pixels = {name: value for name, value in inputs.items() if name.startswith("pixel_")}
        image = self.vlm.model.get_image_features(**pixels, return_dict=True).pooler_output
        return trunk, torch.cat(list(image))

    def _after_image(self, question: str) -> list[int]:
        tokens = self.vlm.wording.tokens(self.vlm.wording.prompt_text(question))
        return tokens[tokens.index(self._placeholder) + 1 :] if self._placeholder in tokens else []

    def _score(
        self, trunk: list[int], image: Tensor, questions: list[list[int]], answers: Sequence[Tokens]
    ) -> Tensor:
        model, nodes = self.vlm.model, node_count(answers)
        losses = []
        # Attention costs the square of the tree's size, so a large frame takes several passes.
        for part in within_budget(
            len(questions), lambda n: len(questions[n]) + nodes, self.node_budget
        ):
            trie = Trie.of([trunk + rest for rest in questions[part]], answers, model.device)
            embedded = model.get_input_embeddings()(trie.tokens)
            embedded[trie.tokens == self._placeholder] = image.to(embedded.dtype)
            states = model.get_decoder()(
                inputs_embeds=embedded[None],
                attention_mask=trie.mask(embedded.dtype)[None, None],
                position_ids=trie.depth[None],
                use_cache=False,
            ).last_hidden_state
            losses.append(trie.losses(states, model.get_output_embeddings()).view(-1, len(answers)))
        return torch.cat(losses)
