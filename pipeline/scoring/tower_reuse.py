"""Keeping what the vision tower gives during a pass, for the next prompt or adapter."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.values import Values
from logitbank.pipeline.scoring.image_embeddings import BankedEmbeddings, write_embeddings
from logitbank.pipeline.scoring.shard_writer import ShardWriter
from logitbank.pipeline.teachers.base import TeacherSpec
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.teachers.vlm_states import StatesSpec

BUDGET_VARIABLE, BUDGET_GIGABYTES = "LOGITBANK_TOWER_GB", 5.0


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
