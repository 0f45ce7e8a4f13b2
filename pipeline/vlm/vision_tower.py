"""An image as a decoder-only VLM's language model takes it: the vision tower's output."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.vlm.model import LoadedVlm


@dataclass(frozen=True, eq=False)
class ImageEmbeddings:
    # Levels × height × width × features. Level 0 is the input embedding of the image's tokens.
    # Qwen3-VL has more, which it adds after its first layers.
    embeddings: Tensor

    @property
    def grid(self) -> tuple[int, int]:
        return self.embeddings.shape[1], self.embeddings.shape[2]


def pixels_of(vlm: LoadedVlm, image: Image) -> dict[str, Tensor]:
    """It needs no weights, and so can run ahead of the model."""
    pixels = dict(vlm.processor.image_processor([[image]], return_tensors="pt"))
    pixels.pop("num_crops", None)  # Gemma 3's, which is for its processor alone
    return pixels


@torch.no_grad()
def encode_image(vlm: LoadedVlm, pixels: dict[str, Tensor]) -> ImageEmbeddings:
    model = vlm.model
    inputs = {name: send(value, model.device) for name, value in pixels.items()}
    inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
    seen = model.get_image_features(**inputs, return_dict=True)
    deeper = getattr(seen, "deepstack_features", None) or []
    levels = torch.stack([level[0] for level in (seen.pooler_output, *deeper)])
    (grid,) = grids(model.config, pixels.get("image_grid_thw"), [levels.shape[1]])
    return ImageEmbeddings(levels.unflatten(1, grid))


def grids(config: Any, patch_grids: Tensor | None, tokens: list[int]) -> list[tuple[int, int]]:
    """Each image's height and width in tokens. Qwen-VL keeps an image's shape; others square it."""
    if patch_grids is None:
        return [(math.isqrt(count), math.isqrt(count)) for count in tokens]
    merged = config.vision_config.spatial_merge_size
    return [(height // merged, width // merged) for _, height, width in patch_grids.tolist()]
