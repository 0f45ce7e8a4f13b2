"""Each image's sight: from the bank where tuning has left it, and else from the vision tower."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch

from logitbank.cache.partition import Shelf
from logitbank.cache.shard import Batch
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.pipeline.vlm.prefetcher import Ahead
from logitbank.pipeline.vlm.vision_tower import Sight, pixels_of, see


class Sights:
    def __init__(self, vlm: LoadedVlm, shelf: Shelf | None = None) -> None:
        self._vlm, self.shelf = vlm, shelf
        self._ahead = Ahead(partial(pixels_of, vlm), vlm.model.device.type)
        self._banked: dict[str, tuple[Batch, int]] = {}
        self.refresh()

    def refresh(self) -> None:
        """Notice what has been put on the shelf since."""
        for batch in self.shelf.batches() if self.shelf else []:
            for offset, key in enumerate(batch.keys):
                self._banked.setdefault(key.decode(), (batch, offset))

    def lacking(self, rows: Iterable[Row]) -> list[Row]:
        """One row for each image that the bank does not have."""
        return [*{r.image_key: r for r in rows if r.image_key not in self._banked}.values()]

    def expect(self, rows: Iterable[Row]) -> None:
        self._ahead.expect(self.lacking(rows))

    def of(self, rows: Iterable[Row]) -> dict[str, Sight]:
        """By image key."""
        frames = {row.image_key: row for row in rows}
        self.expect(frames.values())
        return {key: self._one(row) for key, row in frames.items()}

    def _one(self, row: Row) -> Sight:
        if row.image_key not in self._banked:
            return see(self._vlm, self._ahead.take(row))
        batch, offset = self._banked[row.image_key]
        cell = torch.from_numpy(batch.rows(np.array([offset]))[0, 0])
        return Sight(send(cell, self._vlm.model.device))
