"""Saving cells into the bank as they are scored."""

import time
from collections.abc import Sequence
from typing import Self

from logitbank.cache.bank import Bank
from logitbank.cache.sparse import SparseCells, joined
from logitbank.cache.values import Values

# What a crash can lose, beyond the jobs that are running.
SAVE_EVERY_SECONDS = 10.0
SHARD_VALUES = 2**20
Cells = Values | SparseCells


class ShardWriter:
    """Gathers finished jobs into shards, and saves what it holds however the run ends."""

    def __init__(self, bank: Bank, fingerprint: str, origin: str) -> None:
        self._bank, self._partition, self._origin = bank, bank.partition(fingerprint), origin
        self._held: dict[tuple[tuple[str, ...], type], tuple[list[str], list[Cells], float]] = {}
        self._size, self._saved, self._first_place = 0, time.monotonic(), 0

    def add(self, keys: list[str], labels: Sequence[str], cells: Cells, seconds: float) -> None:
        """`seconds` is the time that these cells took to score."""
        kind = tuple(labels), type(cells)
        held_keys, held_cells, held_seconds = self._held.get(kind, ([], [], 0.0))
        # One assignment, so that Ctrl-C cannot leave keys without their values.
        self._held[kind] = held_keys + keys, [*held_cells, cells], held_seconds + seconds
        self._size += cells.size
        if self._size >= SHARD_VALUES or time.monotonic() - self._saved >= SAVE_EVERY_SECONDS:
            self._save()
            # Only its own, as its caller may still be reading the earlier ones.
            self._bank.compact(self._partition, since=self._first_place)

    def _save(self) -> None:
        for kind, (keys, parts, seconds) in list(self._held.items()):
            place = self._partition.add(keys, kind[0], joined(parts), self._origin, seconds)
            self._first_place = self._first_place or place
            del self._held[kind]
        self._size, self._saved = 0, time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._save()
