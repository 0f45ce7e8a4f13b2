"""Running a decoder-only VLM over a forest. Scoring, tuning and replying all go through here."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.conversations import Turn, images_in
from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.vlm import attention
from logitbank.pipeline.vlm.answer_spans import Vocabulary
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.pipeline.vlm.tree_attention import Memory, TreeAttention
from logitbank.pipeline.vlm.trie import Forest, Prompt
from logitbank.pipeline.vlm.vision_tower import Sight


class Decoder:
    """The language side of the model."""

    def __init__(self, vlm: LoadedVlm) -> None:
        self.vlm, self.model = vlm, vlm.model
        self.model.set_attn_implementation(attention.NAME)
        self.vocabulary = Vocabulary(self.model.get_output_embeddings())
        self.spatial = hasattr(self.model.config.vision_config, "spatial_merge_size")
        self._placeholder = self.model.config.image_token_id
        self._before, self._after = self._marks_around_image()

    def prompt(self, turns: Sequence[Turn], sights: Mapping[str, Sight]) -> Prompt:
        """What the model reads before its reply. `sights` has the turns' images by key."""
        wording, waiting = self.vlm.wording, iter(images_in(turns))
        pieces: list[int | Sight] = []
        for token in wording.prompt_tokens(wording.chat_text(turns)):
            if token == self._placeholder:
                pieces += [*self._before, sights[next(waiting).image_key], *self._after]
            else:
                pieces.append(token)
        return pieces

    def _marks_around_image(self) -> tuple[list[int], list[int]]:
        """The tokens that the processor puts on either side of an image's own."""
        wording, placeholder = self.vlm.wording, self._placeholder
        short = wording.prompt_tokens(wording.prompt_text("?"))
        full = self.vlm.inputs(Image.new("RGB", (64, 64)), "?").input_ids[0].tolist()
        if short.count(placeholder) == 1 and placeholder in full:
            place, first = short.index(placeholder), full.index(placeholder)
            stop, rest = first + full.count(placeholder), len(full) - (len(short) - place - 1)
            if [*full[:place], placeholder, *full[rest:]] == short:
                return full[place:first], full[stop:rest]
        raise LogitbankError("The model's chat template must give an image one place in the text.")


class Decoding:
    """A forest, and what the model has computed of it so far."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self.forest = decoder, Forest(decoder.spatial)
        self._memory: Memory = {}
        self._words = decoder.model.get_input_embeddings()
        self._states = self._words.weight[:0]

    def advance(self) -> Tensor:
        """Every node's last hidden state. Only new nodes are run, and they are remembered."""
        self._states = self._run(self.forest, self._memory)
        return self._states

    def peek(self, larger: Forest) -> Tensor:
        """The same for a copy of the forest that has grown, of which nothing is remembered."""
        return self._run(larger, None)

    def _run(self, forest: Forest, kept: Memory | None) -> Tensor:
        start, vlm, like = len(self._states), self._decoder.vlm, self._states
        if start == len(forest):
            return self._states
        images = {node - start: sight for node, sight in forest.images.items() if node >= start}
        embedded = self._words(send(forest.tokens[start:], like.device))
        deeper = _place_images(embedded, images)
        vlm.places.set([(first, sight.grid) for first, sight in images.items()], like.device)
        states = vlm.model.get_decoder()(
            inputs_embeds=embedded[None],
            position_ids=send(_positions(forest, start, images), like.device),
            # transformers takes a mask of four dimensions as it is, and builds none of its own.
            attention_mask=like.new_zeros(1, 1, 1, 1),
            use_cache=False,
            tree=TreeAttention(forest, start, like, self._memory, kept),
            **deeper,
        ).last_hidden_state[0]
        return torch.cat([self._states, states])


def _place_images(embedded: Tensor, images: Mapping[int, Sight]) -> dict[str, Any]:
    """Write the images over their tokens. Returns the arguments for any deeper levels."""
    if not images:
        return {}
    levels = torch.cat([sight.embeddings.flatten(1, 2) for sight in images.values()], 1)
    levels = send(levels, embedded.device).to(embedded.dtype)
    is_image = np.zeros(len(embedded), bool)
    for first, sight in images.items():
        is_image[first : first + sight.grid[0] * sight.grid[1]] = True
    embedded.index_copy_(0, send(np.flatnonzero(is_image), embedded.device), levels[0])
    if len(levels) == 1:
        return {}
    where = send(is_image[None], embedded.device)
    return {"visual_pos_masks": where, "deepstack_visual_embeds": list(levels[1:])}


def _positions(forest: Forest, start: int, images: Mapping[int, Sight]) -> Any:
    positions = np.array([forest.positions[start:]])
    if not forest.spatial:
        return positions
    # Time, row and column. Text has the same number in all three.
    axes = np.stack(3 * [positions])
    for first, sight in images.items():
        offsets = np.indices((1, *sight.grid)).reshape(3, -1)
        axes[:, 0, first : first + offsets.shape[1]] = positions[0, first] + offsets
    return axes
