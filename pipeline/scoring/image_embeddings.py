"""The frozen vision tower's output in the bank. Tuning and replying read it again and again."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from logitbank.cache.bank import Bank
from logitbank.cache.shard import Shard
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.task import origin
from logitbank.pipeline.runtime.progress import progress
from logitbank.pipeline.scoring.shard_writer import ShardWriter
from logitbank.pipeline.teachers.vlm import VlmSpec

if TYPE_CHECKING:
    from logitbank.pipeline.vlm.image_encoder import ImageEncoder
    from logitbank.pipeline.vlm.model import LoadedVlm

IMAGES_PREFETCHED = 8


class BankedEmbeddings(Mapping[str, Values]):
    """By image key. The bank is read on first use, so a worker can be sent one."""

    def __init__(self, spec: VlmSpec, bank: Bank) -> None:
        self._fingerprint, self._bank = spec.vision_fingerprint, bank

    def __getitem__(self, image_key: str) -> Values:
        shard, offset = self._index[image_key]
        return shard.rows(np.array([offset]))[0, 0]

    def __contains__(self, image_key: object) -> bool:
        return image_key in self._index

    def __iter__(self) -> Iterator[str]:
        return iter(self._index)

    def __len__(self) -> int:
        return len(self._index)

    def filled(self, vlm: "LoadedVlm", rows: Iterable[Row]) -> "ImageEncoder":
        """An encoder that finds these rows' images in the bank, which is given those it lacks."""
        from logitbank.pipeline.vlm.image_encoder import ImageEncoder

        encoder, partition = ImageEncoder(vlm, self), self._bank.partition(self._fingerprint)
        frames = {row.image_key: row for row in rows if row.image_key not in self}
        if not frames:
            return encoder
        lacking = sorted(frames.values(), key=lambda row: (row.folder, row.split))
        with progress("vision tower", len(lacking), "images") as done:
            for source, group in groupby(lacking, lambda row: (row.folder, row.split)):
                own = list(group)
                with ShardWriter(partition, origin(*source)) as writer:
                    for n, row in enumerate(own):
                        encoder.expect(own[n : n + IMAGES_PREFETCHED])
                        image = encoder.of([row])[row.image_key]
                        cell = image.embeddings.float().cpu().numpy()[None, None]
                        # Its label is its grid, as the cells of one label must have one shape.
                        writer.add([row.image_key], ["{}x{}".format(*image.grid)], cell)
                        done(1)
        self._index = self._read_index()
        return encoder

    @cached_property
    def _index(self) -> dict[str, tuple[Shard, int]]:
        return self._read_index()

    def _read_index(self) -> dict[str, tuple[Shard, int]]:
        index: dict[str, tuple[Shard, int]] = {}
        for shard in self._bank.partition(self._fingerprint).shards():
            for offset, key in enumerate(shard.keys):
                index.setdefault(key.decode(), (shard, offset))
        return index
