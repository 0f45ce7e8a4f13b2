"""The frozen vision tower's output in the bank, which any prompt or adapter can reuse.

`TowerWriter` is the one way in. A scoring pass hands it what the tower gave on the way, within a
budget. Tuning and replying need every image, and have `BankedEmbeddings` encode those that lack.
"""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Self

import numpy as np

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.shard import Shard
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row, pieces
from logitbank.pipeline.data.task import origin
from logitbank.pipeline.runtime.progress import progress
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.jobs import ShardWriter, has_gpu, loaded
from logitbank.pipeline.teachers.base import TeacherSpec
from logitbank.pipeline.teachers.vlm import VlmSpec

if TYPE_CHECKING:
    from logitbank.pipeline.vlm.images import ImageEncoder
    from logitbank.pipeline.vlm.model import LoadedVlm

REMEDY = "Use the precision bfloat16, a smaller model or fewer `image_tokens`."
IMAGES_AT_ONCE = {"cpu": 4, "cuda": 32}
BUDGET_VARIABLE, BUDGET_GIGABYTES = "LOGITBANK_TOWER_GB", 5.0
# Gives batches of the rows, in any order, each with its images' levels × height × width × features.
Encode = Callable[[Sequence[Row]], Iterable[tuple[Sequence[Row], list[Values]]]]


class TowerWriter:
    """Banks a tower's output, each image once, up to `room` bytes."""

    def __init__(self, bank: Bank, fingerprint: str, origin: str, room: float = math.inf) -> None:
        self._writer, self._room = ShardWriter(bank, fingerprint, origin), room
        self._kept: set[str] = set()

    @property
    def has_room(self) -> bool:
        return self._room > 0

    def add(self, images: Mapping[str, Values], seconds: float) -> None:
        """`images` is by image key, and `seconds` is the time that each took."""
        for key, levels in images.items():
            if key not in self._kept:
                self._room -= levels.nbytes
                if self._room >= 0:
                    self._kept.add(key)
                    # Its label is its grid, as the cells of one label must have one shape.
                    grid = "{}x{}".format(*levels.shape[1:3])
                    self._writer.add([key], [grid], levels[None, None], seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._writer.__exit__()


class TowerReader(Mapping[str, Values]):
    """A tower's banked output, by image key. It reads on first use, so a worker can be sent one."""

    def __init__(self, bank: Bank, fingerprint: str) -> None:
        self._bank, self._fingerprint = bank, fingerprint

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_index"}

    def __getitem__(self, image_key: str) -> Values:
        shard, offset = self._index[image_key]
        return shard.rows(np.array([offset]))[0, 0]

    def __contains__(self, image_key: object) -> bool:
        return image_key in self._index

    def __iter__(self) -> Iterator[str]:
        return iter(self._index)

    def __len__(self) -> int:
        return len(self._index)

    @cached_property
    def _index(self) -> dict[str, tuple[Shard, int]]:
        index: dict[str, tuple[Shard, int]] = {}
        for shard in self._bank.partition(self._fingerprint).shards():
            for offset, key in enumerate(shard.keys):
                index.setdefault(key.decode(), (shard, offset))
        return index


class BankedEmbeddings(TowerReader):
    """A VLM's banked tower output, which can have the tower encode the images that it lacks."""

    def __init__(self, spec: VlmSpec, bank: Bank) -> None:
        super().__init__(bank, spec.vision_fingerprint)
        self._spec = spec

    def filled(self, vlm: "LoadedVlm", rows: Iterable[Row]) -> "ImageEncoder":
        """Bank these rows' images with this loaded model, and return an encoder that finds them."""
        from logitbank.pipeline.vlm.images import ImageEncoder

        encoder = ImageEncoder(vlm, self)

        def encode(frames: Sequence[Row]) -> Iterator[tuple[Sequence[Row], list[Values]]]:
            encoder.expect(frames)
            for batch in pieces(frames, IMAGES_AT_ONCE[vlm.model.device.type]):
                yield batch, _levels_of(encoder, batch)

        self._add_lacking(rows, encode)
        return encoder

    def fill(self, rows: Iterable[Row], workers: Workers, load_id: str) -> None:
        """Bank these rows' images on workers, which keep the model as `load_id`."""

        def encode(frames: Sequence[Row]) -> Iterable[tuple[Sequence[Row], list[Values]]]:
            size = IMAGES_AT_ONCE["cuda" if all(workers.everywhere(has_gpu)) else "cpu"]
            return workers.map(partial(_tower_job, load_id, self._spec), pieces(frames, size))

        self._add_lacking(rows, encode)

    def _add_lacking(self, rows: Iterable[Row], encode: Encode) -> None:
        if not (frames := {row.image_key: row for row in rows if row.image_key not in self}):
            return
        from logitbank.pipeline.runtime.device import within_memory

        source_of = attrgetter("folder", "split")
        with within_memory(REMEDY), progress("Encoding", len(frames), "images") as done:
            for source, its_frames in groupby(sorted(frames.values(), key=source_of), source_of):
                with TowerWriter(self._bank, self._fingerprint, origin(*source)) as writer:
                    last = time.monotonic()
                    for batch, by_row in encode(list(its_frames)):
                        writer.add(_finite(batch, by_row), (time.monotonic() - last) / len(batch))
                        last = time.monotonic()
                        done(len(batch))
        del self._index  # so that it is read again


def with_banked_tower(spec: TeacherSpec, bank: Bank) -> TeacherSpec:
    """The teacher that runs its vision tower, if any, only on images that the bank lacks."""
    tower = spec.tower
    return spec.with_embeddings(TowerReader(bank, tower.fingerprint)) if tower else spec


def room_for(fingerprint: str, bank: Bank) -> float:
    """How many more bytes of this tower's output scoring passes may leave in the bank."""
    used = sum(shard.path.stat().st_size for shard in bank.partition(fingerprint).shards())
    given = os.environ.get(BUDGET_VARIABLE) or BUDGET_GIGABYTES
    try:
        return 1e9 * float(given) - used
    except ValueError:
        raise LogitbankError(
            f"{BUDGET_VARIABLE} is {given!r}. Give a number of gigabytes, such as 20 or 0.5."
        ) from None


def _tower_job(load_id: str, spec: VlmSpec, rows: Sequence[Row]) -> list[Values]:
    from logitbank.pipeline.vlm.images import ImageEncoder

    with loaded(load_id, spec.loaded) as vlm:
        return _levels_of(ImageEncoder(vlm), rows)


def _levels_of(encoder: "ImageEncoder", rows: Sequence[Row]) -> list[Values]:
    images = encoder.of(rows)
    return [images[row.image_key].values for row in rows]


def _finite(rows: Sequence[Row], by_row: Sequence[Values]) -> dict[str, Values]:
    """The tower's output by image key. It raises if any is not finite."""
    for row, levels in zip(rows, by_row, strict=True):
        if not np.isfinite(levels).all():
            raise LogitbankError(
                f"The vision tower's output for {row.image} is not finite. "
                "Check the model's weights and precision."
            )
    return {row.image_key: levels for row, levels in zip(rows, by_row, strict=True)}
