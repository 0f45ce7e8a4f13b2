"""A loaded VLM, its inputs for an image and a question, and where the images lie in them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import transformers
from PIL.Image import Image
from torch import Tensor, nn

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.runtime.device import free_memory, send
from logitbank.pipeline.runtime.pretrained import load_config, load_on_cpu, load_outline
from logitbank.pipeline.runtime.processors import show_whole
from logitbank.pipeline.vlm.tokenization import Tokenization

# With fewer, reading the weights takes longer than multiplying by them.
FEWEST_TOKENS = 1280
# So that a layer's activations stay in a processor's cache.
CPU_LAYER_VALUES = 2**21


class ImagePositions:
    """Where the images lie in the pass that is running, for VP-LoRA's blocks to read."""

    def __init__(self) -> None:
        # For each shape of image: images × height × width, of positions in the flattened batch.
        self.grids: list[Tensor] = []
        # Results that several layers of this pass share.
        self.shared: dict[object, list[Tensor]] = {}

    def set(self, images: Sequence[tuple[int, tuple[int, int]]], device: torch.device) -> None:
        """`images` has each one's first position, and its height and width in tokens."""
        firsts: dict[tuple[int, int], list[int]] = {}
        for first, grid in images:
            firsts.setdefault(grid, []).append(first)
        self.grids = [
            send(np.add.outer(starts, np.arange(height * width).reshape(height, width)), device)
            for (height, width), starts in firsts.items()
        ]
        self.shared = {}


class LoadedVlm:
    """A transformers model with its processor, set to show it each image whole."""

    def __init__(
        self,
        model: Any,
        tokenization: Tokenization,
        corrected: bool = True,
        precision: str = "float32",
    ) -> None:
        """Without `corrected`, it crops and tiles as it did for the cells of earlier releases."""
        self.model, self.tokenization, self.processor = model, tokenization, tokenization.processor
        self.precision, self.image_positions = precision, ImagePositions()
        # Where the engine runs the language model over tries: see fused.py.
        self.fused_language_model: Callable[..., Tensor] | None = None
        images = self.processor.image_processor
        # No release has left these on, so they are no part of a fingerprint.
        for tiling in ("do_image_splitting", "do_pan_and_scan"):
            if hasattr(images, tiling):
                setattr(images, tiling, False)
        self._untiled = show_whole(images, model.config) if corrected else {}
        if hasattr(model.config, "num_query_tokens"):
            # Older checkpoints of the BLIP-2 family leave these out, and then ignore the image.
            self.processor.num_query_tokens = model.config.num_query_tokens
            model.config.image_token_index = tokenization.tokenizer.convert_tokens_to_ids("<image>")
            _give_embedding(model.get_input_embeddings(), model.config.image_token_index)

    @classmethod
    def on_cpu(
        cls, folder: Path, prompt: str, precision: str = "float32", adapter: Path | None = None
    ) -> Self:
        """The model on PyTorch's stock kernels, so that an adapter can still be added.

        `adapter` is the folder of a peft adapter, of which only the processor's files are read.
        """
        tokenization = Tokenization.load(folder, prompt, adapter)
        model = load_on_cpu(_model_class(folder), folder, precision)
        return cls(_able_to_answer(model, folder), tokenization, precision=precision)

    @classmethod
    def outline(
        cls, folder: Path, prompt: str, adapter: Path | None = None, corrected: bool = True
    ) -> Self:
        """The model with shapes and no weights, which can be checked but not run."""
        tokenization = Tokenization.load(folder, prompt, adapter)
        model = load_outline(_model_class(folder), folder)
        return cls(_able_to_answer(model, folder), tokenization, corrected)

    def cap_image_tokens(self, most: int) -> None:
        """Have Qwen-VL's processor shrink any image that would have more, keeping its shape."""
        images = self.processor.image_processor
        pixels = most * (images.patch_size * images.merge_size) ** 2
        least = min(images.size["shortest_edge"], pixels // 4)
        images.size = type(images.size)(shortest_edge=least, longest_edge=pixels)

    def inputs(self, image: Image, question: str) -> Any:
        """What the model takes for one image and question, as the processor makes it."""
        inputs = self.with_image(image, self.tokenization.prompt_text(question))
        placeholder = getattr(self.model.config, "image_token_id", None)
        if placeholder is not None and not (inputs["input_ids"] == placeholder).any():
            raise LogitbankError(
                "The teacher's processor puts no image token in the prompt, so the model would "
                "ignore the image. Save the model again with its own processor."
            )
        return inputs

    def with_image(self, image: Image, text: str) -> Any:
        tokenization, placeholder = self.tokenization, getattr(self.processor, "image_token", None)
        placed = (
            tokenization.chats
            or tokenization.has_encoder
            or hasattr(self.processor, "num_query_tokens")
        )
        if not placed and isinstance(placeholder, str) and placeholder not in text:
            text = placeholder + text
        return self.processed([[image]] if tokenization.chats else image, text)

    def processed(self, images: Any, text: str) -> Any:
        options = {"add_special_tokens": False} if self.tokenization.has_start(text) else {}
        options |= self._untiled
        try:
            inputs = self.processor(images=images, text=[text], return_tensors="pt", **options)
        except (ValueError, TypeError, AttributeError, ImportError) as error:
            raise LogitbankError(
                f"The teacher's processor cannot read the prompt {text[:200]!r} ({error}). "
                "Save the model again with its own processor and chat template."
            ) from None
        is_outline = self.model.device.type == "meta"
        return inputs if is_outline else inputs.to(self.model.device, self.model.dtype)

    def tokens_at_once(self) -> int:
        """How many tokens a pass should hold, going by the model's width and the memory."""
        config = self.model.config.text_config
        widest = getattr(config, "d_ff", None) or config.intermediate_size
        if self.model.device.type == "cpu":
            return max(FEWEST_TOKENS, CPU_LAYER_VALUES // widest)
        # A pass keeps each layer's keys and values, beside a few of the widest activations.
        values = 2 * config.num_hidden_layers * config.hidden_size + 8 * widest
        room = free_memory(self.model.device) // 4
        return max(FEWEST_TOKENS, room // (values * self.model.dtype.itemsize))


def _model_class(folder: Path) -> Any:
    # The automatic class would load BLIP's answering weights into its captioning model.
    saved_as = (load_config(folder).architectures or [""])[0]
    return getattr(transformers, saved_as, transformers.AutoModelForImageTextToText)


def _able_to_answer(model: Any, folder: Path) -> Any:
    if not model.can_generate():
        raise LogitbankError(
            f"{folder} is a {type(model).__name__}, which cannot write answers. "
            "Choose another teacher."
        )
    return model


def _give_embedding(words: nn.Embedding, token: int | None) -> None:
    """Pad the embeddings to include `token`, as InstructBLIP-Vicuna's stop short of `<image>`."""
    if token is not None and token >= len(words.weight):
        longer = nn.functional.pad(words.weight, (0, 0, 0, token + 1 - len(words.weight)))
        words.weight = nn.Parameter(longer, requires_grad=False)
