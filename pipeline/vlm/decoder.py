"""The language side of a decoder-only VLM as it runs over a trie, and its attention."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.conversations import Turn, images_in
from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.runtime.kernels import SharedLinear, product, suits_onednn
from logitbank.pipeline.vlm.answer_spans import Vocabulary
from logitbank.pipeline.vlm.fused import fused_language_model, run_over_trie
from logitbank.pipeline.vlm.images import ImageEmbeddings
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.pipeline.vlm.trie import Prompt, Trie
from logitbank.pipeline.vlm.trie_pass import TreeAttention

NAME = "logitbank"
# From this many tokens on, a call for each attention head is quicker than PyTorch's fused kernel.
LONG = 512


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Takes batch × attention heads × tokens × width, and gives it with the middle two swapped."""
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    if tree := options.get("tree"):
        by_node = (part.transpose(1, 2).squeeze(0) for part in (query, key, value))
        window = options.get("sliding_window")
        return tree.attend(module.layer_idx, *by_node, scale, window)[None], None
    whole = (
        attention_mask is None and not options.get("is_causal", True) and query.shape == key.shape
    )
    if whole and key.shape[2] >= LONG and suits_onednn(key) and not key.requires_grad:
        return _by_attention_head(query * scale, key, value), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)


def _by_attention_head(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    mixed = torch.empty_like(query)
    for row in range(len(query)):
        for n in range(query.shape[1]):
            weights = product(query[row, n].contiguous(), key[row, n].contiguous())
            torch.softmax(weights, -1, out=weights)
            mixed[row, n] = product(weights, value[row, n].contiguous().T)
    return mixed.transpose(1, 2)


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, sdpa_mask)


def fuse_language_model(vlm: LoadedVlm) -> None:
    """Have the engine run the language model over tries, if it suits it."""
    vlm.model.set_attn_implementation(NAME)
    language_model = vlm.model.get_decoder()
    if fused := fused_language_model(language_model, vlm.precision):
        vlm.fused_language_model = fused
        for layer in language_model.modules():
            if type(layer) is torch.nn.Linear and suits_onednn(layer.weight):
                layer.__class__ = SharedLinear


class Decoder:
    """A decoder-only language model, which runs over a trie of images and tokens."""

    def __init__(self, vlm: LoadedVlm) -> None:
        self.vlm, self.model = vlm, vlm.model
        self.model.set_attn_implementation(NAME)
        self.vocabulary = Vocabulary(self.model.get_output_embeddings(), precision=vlm.precision)
        self.spatial = hasattr(self.model.config.vision_config, "spatial_merge_size")
        self.whole_images = self.model.config.model_type == "gemma3"
        self._placeholder = self.model.config.image_token_id
        self._before, self._after = self._marks_around_image()

    def prompt(self, turns: Sequence[Turn], images: Mapping[str, ImageEmbeddings]) -> Prompt:
        """What the model reads before its reply. `images` has the turns' images by key."""
        tokenization, waiting = self.vlm.tokenization, iter(images_in(turns))
        pieces: list[int | ImageEmbeddings] = []
        for token in self._tokens(tokenization.chat_text(turns)):
            if token == self._placeholder:
                pieces += [*self._before, images[next(waiting).image_key], *self._after]
            else:
                pieces.append(token)
        return pieces

    @property
    def no_states(self) -> Tensor:
        return self.model.get_input_embeddings().weight[:0]

    def new_trie(self) -> Trie:
        return Trie(self.spatial, self.whole_images)

    def run(self, trie: Trie, start: int, tree: TreeAttention) -> Tensor:
        words = self.model.get_input_embeddings()
        device = words.weight.device
        images = {node - start: image for node, image in trie.images.items() if node >= start}
        embedded = words(send(trie.tokens[start:], device))
        deeper = _place_images(embedded, images)
        self.vlm.image_positions.set([(n, image.grid) for n, image in images.items()], device)
        positions = send(_positions(trie, start, images), device)
        if self.vlm.fused_language_model:
            return self.vlm.fused_language_model(embedded, positions, tree)
        return run_over_trie(self.model.get_decoder(), embedded, positions, tree, **deeper)

    def _tokens(self, text: str) -> list[int]:
        """The text's tokens, with one placeholder for each image."""
        processor = self.vlm.processor
        if written_out := getattr(processor, "full_image_sequence", None):
            # Gemma 3 puts line breaks around an image, and they merge with the text's own.
            token = processor.tokenizer.image_token
            marked = written_out.replace(token * processor.image_seq_length, token)
            text = text.replace(processor.boi_token, marked)
        return self.vlm.tokenization.prompt_tokens(text)

    def _marks_around_image(self) -> tuple[list[int], list[int]]:
        """The tokens that the processor puts on either side of an image's own."""
        tokenization, placeholder = self.vlm.tokenization, self._placeholder
        short = self._tokens(tokenization.prompt_text("?"))
        full = self.vlm.inputs(Image.new("RGB", (64, 64)), "?").input_ids[0].tolist()
        if short.count(placeholder) == 1 and placeholder in full:
            place, first = short.index(placeholder), full.index(placeholder)
            stop, rest = first + full.count(placeholder), len(full) - (len(short) - place - 1)
            if [*full[:place], placeholder, *full[rest:]] == short:
                return full[place:first], full[stop:rest]
        raise LogitbankError("The model's chat template must give an image one place in the text.")


def _place_images(embedded: Tensor, images: Mapping[int, ImageEmbeddings]) -> dict[str, Any]:
    """Write the images over their tokens. Returns the arguments for any deeper levels."""
    if not images:
        return {}
    levels = torch.cat([image.embeddings.flatten(1, 2) for image in images.values()], 1)
    levels = send(levels, embedded.device).to(embedded.dtype)
    is_image = np.zeros(len(embedded), bool)
    for first, image in images.items():
        is_image[first : first + image.grid[0] * image.grid[1]] = True
    embedded.index_copy_(0, send(np.flatnonzero(is_image), embedded.device), levels[0])
    if len(levels) == 1:
        return {}
    where = send(is_image[None], embedded.device)
    return {"visual_pos_masks": where, "deepstack_visual_embeds": list(levels[1:])}


def _positions(trie: Trie, start: int, images: Mapping[int, ImageEmbeddings]) -> Any:
    positions = np.array([trie.positions[start:]])
    if not trie.spatial:
        return positions
    # Time, row and column. Text has the same number in all three.
    axes = np.stack(3 * [positions])
    for first, image in images.items():
        offsets = np.indices((1, *image.grid)).reshape(3, -1)
        axes[:, 0, first : first + offsets.shape[1]] = positions[0, first] + offsets
    return axes
