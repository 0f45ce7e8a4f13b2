"""The frozen vision tower's output in the bank, which any prompt or adapter can reuse."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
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
from logitbank.pipeline.teachers.vlm_states import StatesSpec

if TYPE_CHECKING:
    from logitbank.pipeline.vlm.images import ImageEncoder
    from logitbank.pipeline.vlm.model import LoadedVlm

REMEDY = "Use the precision bfloat16, a smaller model or fewer `image_tokens`."
IMAGES_AT_ONCE = {"cpu": 4, "cuda": 32}
# Gives each row, in any order, with its image's levels × height × width × features.
Embed = Callable[[Sequence[Row]], Iterable[tuple[Row, Values]]]
BUDGET_VARIABLE, BUDGET_GIGABYTES = "LOGITBANK_TOWER_GB", 5.0


class BankedEmbeddings(Mapping[str, Values]):
    """By image key. The bank is read on first use, so a worker can be sent one."""

    def __init__(self, spec: VlmSpec, bank: Bank) -> None:
        self._spec, self._fingerprint, self._bank = spec, spec.vision_fingerprint, bank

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

    def filled(self, vlm: "LoadedVlm", rows: Iterable[Row]) -> "ImageEncoder":
        """An encoder that finds these rows' images in the bank, which is given those it lacks."""
        from logitbank.pipeline.vlm.images import ImageEncoder

        encoder = ImageEncoder(vlm, self)

        def embed(frames: Sequence[Row]) -> Iterator[tuple[Row, Values]]:
            encoder.expect(frames)
            for some in pieces(frames, IMAGES_AT_ONCE[vlm.model.device.type]):
                yield from zip(some, _levels_of(encoder, some), strict=True)

        self._add(self._lacking(rows), embed)
        return encoder

    def fill(self, rows: Iterable[Row], workers: Workers, load_id: str) -> None:
        """The same on workers, which keep the model as `load_id`."""

        def embed(frames: Sequence[Row]) -> Iterator[tuple[Row, Values]]:
            size = IMAGES_AT_ONCE["cuda" if all(workers.everywhere(has_gpu)) else "cpu"]
            job = partial(_tower_job, load_id, self._spec)
            for some, levels in workers.map(job, pieces(frames, size)):
                yield from zip(some, levels, strict=True)

        self._add(self._lacking(rows), embed)

    def _lacking(self, rows: Iterable[Row]) -> list[Row]:
        """One row for each of the images that the bank lacks."""
        return list({row.image_key: row for row in rows if row.image_key not in self}.values())

    def _add(self, frames: Sequence[Row], embed: Embed) -> None:
        """Bank what `embed` gives for these rows' images."""
        if not frames:
            return
        from logitbank.pipeline.runtime.device import within_memory

        source_of = attrgetter("folder", "split")
        with within_memory(REMEDY), progress("vision tower", len(frames), "images") as done:
            for source, own in groupby(sorted(frames, key=source_of), source_of):
                with ShardWriter(self._bank, self._fingerprint, origin(*source)) as writer:
                    last = time.monotonic()
                    for row, levels in embed(list(own)):
                        if not np.isfinite(levels).all():
                            raise LogitbankError(
                                f"The vision tower's output for {row.image} is not finite. "
                                "Check the model's weights and precision."
                            )
                        write_embeddings(writer, row.image_key, levels, time.monotonic() - last)
                        last = time.monotonic()
                        done(1)
        self._index = self._read_index()

    @cached_property
    def _index(self) -> dict[str, tuple[Shard, int]]:
        return self._read_index()

    def _read_index(self) -> dict[str, tuple[Shard, int]]:
        index: dict[str, tuple[Shard, int]] = {}
        for shard in self._bank.partition(self._fingerprint).shards():
            for offset, key in enumerate(shard.keys):
                index.setdefault(key.decode(), (shard, offset))
        return index


def write_embeddings(writer: ShardWriter, image_key: str, levels: Values, seconds: float) -> None:
    # Its label is its grid, as the cells of one label must have one shape.
    writer.add([image_key], ["{}x{}".format(*levels.shape[1:3])], levels[None, None], seconds)


def _tower_job(load_id: str, spec: VlmSpec, rows: Sequence[Row]) -> list[Values]:
    from logitbank.pipeline.vlm.images import ImageEncoder

    with loaded(load_id, spec.loaded) as vlm:
        return _levels_of(ImageEncoder(vlm), rows)


def _levels_of(encoder: "ImageEncoder", rows: Sequence[Row]) -> list[Values]:
    images = encoder.of(rows)
    return [images[row.image_key].values for row in rows]


def fast_vlm_of(spec: TeacherSpec) -> VlmSpec | None:
    """Only the fast scorers run the tower apart from the rest."""
    vlm = spec.vlm if isinstance(spec, StatesSpec) else spec
    return vlm if isinstance(vlm, VlmSpec) and vlm.is_fast else None


def with_banked_tower(spec: TeacherSpec, bank: Bank) -> TeacherSpec:
    if not (vlm := fast_vlm_of(spec)):
        return spec
    vlm = replace(vlm, embeddings=BankedEmbeddings(vlm, bank))
    return replace(spec, vlm=vlm) if isinstance(spec, StatesSpec) else vlm


class TowerKeeper:
    """It stops keeping once the bank has the budget's worth of this tower's output."""

    def __init__(self, vlm: VlmSpec, bank: Bank, origin: str) -> None:
        shards = bank.partition(vlm.vision_fingerprint).shards()
        self._room = _budget() - sum(shard.path.stat().st_size for shard in shards)
        self._writer = ShardWriter(bank, vlm.vision_fingerprint, origin)
        self._kept: set[str] = set()

    @property
    def has_room(self) -> bool:
        return self._room > 0

    def keep(self, images: Mapping[str, Values]) -> None:
        for key, levels in images.items():
            if key not in self._kept:
                self._room -= levels.nbytes
                if self._room >= 0:
                    self._kept.add(key)
                    # The time of the cells that it was made for includes its own.
                    write_embeddings(self._writer, key, levels, seconds=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._writer.__exit__()


def _budget() -> float:
    given = os.environ.get(BUDGET_VARIABLE) or BUDGET_GIGABYTES
    try:
        return 1e9 * float(given)
    except ValueError:
        raise LogitbankError(
            f"{BUDGET_VARIABLE} is {given!r}. Give a number of gigabytes, such as 20 or 0.5."
        ) from None
