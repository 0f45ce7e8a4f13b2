"""Each image's embeddings: those that are known already, or else the vision tower's."""

from collections.abc import Iterable, Mapping
from functools import partial

import torch

from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.pipeline.vlm.prefetcher import Prefetcher
from logitbank.pipeline.vlm.vision_tower import ImageEmbeddings, encode_image, pixels_of


class ImageEncoder:
    def __init__(self, vlm: LoadedVlm, known: Mapping[str, Values] | None = None) -> None:
        """`known` has some images' embeddings, by image key."""
        self._vlm, self._known = vlm, {} if known is None else known
        self._prefetcher = Prefetcher(partial(pixels_of, vlm), vlm.model.device.type)

    def expect(self, rows: Iterable[Row]) -> None:
        self._prefetcher.expect(row for row in rows if row.image_key not in self._known)

    def of(self, rows: Iterable[Row]) -> dict[str, ImageEmbeddings]:
        """By image key."""
        frames = {row.image_key: row for row in rows}
        self.expect(frames.values())
        return {key: self._one(row) for key, row in frames.items()}

    def _one(self, row: Row) -> ImageEmbeddings:
        if row.image_key not in self._known:
            return encode_image(self._vlm, self._prefetcher.take(row))
        known = torch.from_numpy(self._known[row.image_key])
        return ImageEmbeddings(send(known, self._vlm.model.device))
