"""A VLM's images, as its vision tower embeds them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from logitbank.cache.values import Values
from logitbank.pipeline.data.images.prefetcher import Pixels, Prefetcher, size_of
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.vlm.model import LoadedVlm

# The pixels in one pass of the tower. On a CPU, more than 512 × 512 would outgrow the cache.
BATCH_BYTES = {"cpu": 3 * 2**20, "cuda": 2**26}


@dataclass(frozen=True, eq=False)
class ImageEmbeddings:
    # Levels × height × width × features. Level 0 is the input embedding of the image's tokens.
    # Qwen3-VL has more, which it adds after its first layers. The BLIPs' patches are one row.
    embeddings: Tensor

    @property
    def grid(self) -> tuple[int, int]:
        return self.embeddings.shape[1], self.embeddings.shape[2]

    @property
    def values(self) -> Values:
        return self.embeddings.float().cpu().numpy()


Images = Mapping[str, ImageEmbeddings]  # by image key


def pixels_of(vlm: LoadedVlm, image: Image) -> dict[str, Tensor]:
    """The tower's inputs for an image. This needs no weights, and so can run ahead of the model."""
    pixels = dict(vlm.processor.image_processor([[image]], return_tensors="pt"))
    pixels.pop("num_crops", None)  # Gemma 3's, which is for its processor alone
    return pixels


@torch.no_grad()
def encode_images(vlm: LoadedVlm, images: Sequence[dict[str, Tensor]]) -> list[ImageEmbeddings]:
    """The images' embeddings, from one pass of the tower."""
    model = vlm.model
    pixels = {name: torch.cat([image[name] for image in images]) for name in images[0]}
    inputs = {name: send(value, model.device) for name, value in pixels.items()}
    inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
    if model.config.model_type in ("blip", "instructblip"):
        patches = model.vision_model(**inputs).last_hidden_state
        return [ImageEmbeddings(image[None, None]) for image in patches]
    seen = model.get_image_features(**inputs, return_dict=True)
    tokens = [len(image) for image in seen.pooler_output]
    deeper = getattr(seen, "deepstack_features", None) or []
    # A level may come by image or as one run of tokens.
    levels = [
        torch.cat(list(level)).view(sum(tokens), -1) for level in (seen.pooler_output, *deeper)
    ]
    shapes = grids(model.config, pixels.get("image_grid_thw"), tokens)
    by_image = zip(torch.stack(levels).split(tokens, 1), shapes, strict=True)
    return [ImageEmbeddings(image.unflatten(1, grid)) for image, grid in by_image]


def grids(config: Any, patch_grids: Tensor | None, tokens: list[int]) -> list[tuple[int, int]]:
    """Each image's height and width in tokens. Qwen-VL keeps an image's shape; others square it."""
    if patch_grids is None:
        return [(math.isqrt(count), math.isqrt(count)) for count in tokens]
    merged = config.vision_config.spatial_merge_size
    return [(height // merged, width // merged) for _, height, width in patch_grids.tolist()]


class ImageEncoder:
    """Embeds images with a VLM's vision tower, unless their embeddings are known."""

    def __init__(self, vlm: LoadedVlm, known: Mapping[str, Values] | None = None) -> None:
        """`known` has some images' embeddings, by image key."""
        self._vlm, self._known = vlm, {} if known is None else known
        self._prefetcher = Prefetcher(lambda image, _: pixels_of(vlm, image))
        self._batch_bytes = BATCH_BYTES[vlm.model.device.type]

    def expect(self, rows: Iterable[Row]) -> None:
        self._prefetcher.expect(row for row in rows if row.image_key not in self._known)

    def of(self, rows: Iterable[Row]) -> dict[str, ImageEmbeddings]:
        """The embeddings of the rows' images, by image key."""
        frames = {row.image_key: row for row in rows}
        self.expect(frames.values())
        found = {key: self._banked(key) for key in frames if key in self._known}
        for batch in self._batches(row for key, row in frames.items() if key not in found):
            found.update(zip(batch, self._encoded(list(batch.values())), strict=True))
        return {key: found[key] for key in frames}

    def new_among(self, images: Images) -> Images:
        """The images that were not known, so that the tower had to encode them."""
        return {key: image for key, image in images.items() if key not in self._known}

    def _encoded(self, batch: list[Pixels]) -> list[ImageEmbeddings]:
        """The batch's embeddings. If the GPU's memory runs out, batches are halved from then on."""
        try:
            return encode_images(self._vlm, batch)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
        self._batch_bytes, half = sum(map(size_of, batch)) // 2, len(batch) // 2
        return [*self._encoded(batch[:half]), *self._encoded(batch[half:])]

    def _banked(self, key: str) -> ImageEmbeddings:
        return ImageEmbeddings(send(torch.from_numpy(self._known[key]), self._vlm.model.device))

    def _batches(self, rows: Iterable[Row]) -> Iterator[dict[str, Pixels]]:
        batch: dict[str, Pixels] = {}
        for row in rows:
            pixels = self._prefetcher.take(row)
            if batch and not self._has_room(list(batch.values()), pixels):
                yield batch
                batch = {}
            batch[row.image_key] = pixels
        if batch:
            yield batch

    def _has_room(self, batch: list[Pixels], pixels: Pixels) -> bool:
        """Whether the image can join the batch. Qwen-VL's runs of patches may differ in length."""
        is_alike = all(part.shape[1:] == batch[0][name].shape[1:] for name, part in pixels.items())
        size = sum(map(size_of, [*batch, pixels]))
        return is_alike and size <= self._batch_bytes
