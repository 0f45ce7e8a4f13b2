"""Saving cells into the bank as they are scored."""

import time
from collections.abc import Sequence
from typing import Self

import numpy as np

from logitbank.cache.partition import Partition
from logitbank.cache.values import Values

# What a crash can lose, beyond the jobs that are running.
SAVE_EVERY_SECONDS = 10.0
SHARD_VALUES = 2**20


class ShardWriter:
    """Gathers finished jobs into shards, and saves what it holds however the run ends."""

    def __init__(self, partition: Partition, origin: str) -> None:
        self._partition, self._origin = partition, origin
        self._held: dict[tuple[str, ...], tuple[list[str], list[Values]]] = {}
        self._size, self._saved = 0, time.monotonic()

    def add(self, keys: list[str], labels: Sequence[str], values: Values) -> None:
        held_keys, held_values = self._held.get(tuple(labels), ([], []))
        # One assignment, so that Ctrl-C cannot leave keys without their values.
        self._held[tuple(labels)] = held_keys + keys, [*held_values, values]
        self._size += values.size
        if self._size >= SHARD_VALUES or time.monotonic() - self._saved >= SAVE_EVERY_SECONDS:
            self._save()

    def _save(self) -> None:
        seconds_a_value = (time.monotonic() - self._saved) / max(1, self._size)
        for labels, (keys, parts) in list(self._held.items()):
            values = np.concatenate(parts)
            self._partition.add(keys, labels, values, self._origin, seconds_a_value * values.size)
            del self._held[labels]
        self._size, self._saved = 0, time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._save()
