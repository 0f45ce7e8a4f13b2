"""Each image's sight: from the bank where tuning has left it, and else from the vision tower."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch

from logitbank.cache.partition import Partition
from logitbank.cache.shard import Shard
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.pipeline.vlm.prefetcher import Prefetcher
from logitbank.pipeline.vlm.vision_tower import ImageEmbeddings, encode_image, pixels_of


class ImageEncoder:
    def __init__(self, vlm: LoadedVlm, partition: Partition | None = None) -> None:
        self._vlm, self.partition = vlm, partition
        self._prefetcher = Prefetcher(partial(pixels_of, vlm), vlm.model.device.type)
        self._banked: dict[str, tuple[Shard, int]] = {}
        self.refresh()

    def refresh(self) -> None:
        """Notice what has been put on the shelf since."""
        for shard in self.partition.shards() if self.partition else []:
            for offset, key in enumerate(shard.keys):
                self._banked.setdefault(key.decode(), (shard, offset))

    def lacking(self, rows: Iterable[Row]) -> list[Row]:
        """One row for each image that the bank does not have."""
        return [*{r.image_key: r for r in rows if r.image_key not in self._banked}.values()]

    def expect(self, rows: Iterable[Row]) -> None:
        self._prefetcher.expect(self.lacking(rows))

    def of(self, rows: Iterable[Row]) -> dict[str, ImageEmbeddings]:
        """By image key."""
        frames = {row.image_key: row for row in rows}
        self.expect(frames.values())
        return {key: self._one(row) for key, row in frames.items()}

    def _one(self, row: Row) -> ImageEmbeddings:
        if row.image_key not in self._banked:
            return encode_image(self._vlm, self._prefetcher.take(row))
        shard, offset = self._banked[row.image_key]
        cell = torch.from_numpy(shard.rows(np.array([offset]))[0, 0])
        return ImageEmbeddings(send(cell, self._vlm.model.device))
