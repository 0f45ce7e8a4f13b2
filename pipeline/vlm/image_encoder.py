"""Each image's embeddings: those that are known already, or else the vision tower's."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import torch

from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.pipeline.vlm.prefetcher import Pixels, Prefetcher, size_of
from logitbank.pipeline.vlm.vision_tower import (
    ImageEmbeddings,
    encode_images,
    pixels_of,
)

# Of pixels, in one pass of the tower. On a CPU, more than 512 × 512 would outgrow the cache.
BATCH_BYTES = {"cpu": 3 * 2**20, "cuda": 2**26}


class ImageEncoder:
    def __init__(self, vlm: LoadedVlm, known: Mapping[str, Values] | None = None) -> None:
        """`known` has some images' embeddings, by image key."""
        self._vlm, self._known = vlm, {} if known is None else known
        self._prefetcher = Prefetcher(partial(pixels_of, vlm), vlm.model.device.type)
        self._batch_bytes = BATCH_BYTES[vlm.model.device.type]
        # While this is a dict, it is given whatever the tower encodes, for the bank to keep.
        self.encoded: dict[str, ImageEmbeddings] | None = None

    def expect(self, rows: Iterable[Row]) -> None:
        self._prefetcher.expect(row for row in rows if row.image_key not in self._known)

    def of(self, rows: Iterable[Row]) -> dict[str, ImageEmbeddings]:
        """By image key."""
        frames = {row.image_key: row for row in rows}
        self.expect(frames.values())
        found = {key: self._banked(key) for key in frames if key in self._known}
        for batch in self._batches(row for key, row in frames.items() if key not in found):
            new = dict(zip(batch, self._encoded(list(batch.values())), strict=True))
            found.update(new)
            if self.encoded is not None:
                self.encoded.update(new)
        return {key: found[key] for key in frames}

    def _encoded(self, batch: list[Pixels]) -> list[ImageEmbeddings]:
        """Out of GPU memory, it halves the batch, and stays at that size."""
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
        """Qwen-VL's images are runs of patches, which join whatever their lengths."""
        is_alike = all(own.shape[1:] == batch[0][name].shape[1:] for name, own in pixels.items())
        size = sum(map(size_of, [*batch, pixels]))
        return is_alike and size <= self._batch_bytes
