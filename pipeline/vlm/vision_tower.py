"""An image as the rest of a VLM takes it: the vision tower's output."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from logitbank.cache.values import Values
from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.vlm.model import LoadedVlm


@dataclass(frozen=True, eq=False)
class ImageEmbeddings:
    # Levels × height × width × features. Level 0 is the input embedding of the image's tokens.
    # Qwen3-VL has more, which it adds after its first layers. InstructBLIP's patches are one row.
    embeddings: Tensor

    @property
    def grid(self) -> tuple[int, int]:
        return self.embeddings.shape[1], self.embeddings.shape[2]

    @property
    def values(self) -> Values:
        return self.embeddings.float().cpu().numpy()


def pixels_of(vlm: LoadedVlm, image: Image) -> dict[str, Tensor]:
    """It needs no weights, and so can run ahead of the model."""
    pixels = dict(vlm.processor.image_processor([[image]], return_tensors="pt"))
    pixels.pop("num_crops", None)  # Gemma 3's, which is for its processor alone
    return pixels


@torch.no_grad()
def encode_images(vlm: LoadedVlm, images: Sequence[dict[str, Tensor]]) -> list[ImageEmbeddings]:
    """In one pass of the tower."""
    model = vlm.model
    pixels = {name: torch.cat([image[name] for image in images]) for name in images[0]}
    inputs = {name: send(value, model.device) for name, value in pixels.items()}
    inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
    if model.config.model_type == "instructblip":
        patches = model.vision_model(**inputs).last_hidden_state
        return [ImageEmbeddings(own[None, None]) for own in patches]
    seen = model.get_image_features(**inputs, return_dict=True)
    tokens = [len(own) for own in seen.pooler_output]
    deeper = getattr(seen, "deepstack_features", None) or []
    # A level may come by image or as one run of tokens.
    levels = [
        torch.cat(list(level)).view(sum(tokens), -1) for level in (seen.pooler_output, *deeper)
    ]
    shapes = grids(model.config, pixels.get("image_grid_thw"), tokens)
    by_image = zip(torch.stack(levels).split(tokens, 1), shapes, strict=True)
    return [ImageEmbeddings(own.unflatten(1, grid)) for own, grid in by_image]


def grids(config: Any, patch_grids: Tensor | None, tokens: list[int]) -> list[tuple[int, int]]:
    """Each image's height and width in tokens. Qwen-VL keeps an image's shape; others square it."""
    if patch_grids is None:
        return [(math.isqrt(count), math.isqrt(count)) for count in tokens]
    merged = config.vision_config.spatial_merge_size
    return [(height // merged, width // merged) for _, height, width in patch_grids.tolist()]
