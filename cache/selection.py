"""An index of where some rows × labels lie among a partition's shards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from logitbank.cache.keys import key_array
from logitbank.cache.shard import Shard
from logitbank.cache.software import Software, software
from logitbank.cache.values import Values


@dataclass(frozen=True)
class Misses:
    """Rows, by their first position in the selection, that all lack the same labels."""

    positions: NDArray[np.intp]
    labels: tuple[str, ...]


class Selection:
    """Takes memory for each row, but none for each cell."""

    def __init__(self, shards: Sequence[Shard], keys: Sequence[str], labels: Sequence[str]):
        self.keys, self.labels = keys, tuple(labels)
        self._shards = shards
        # A slot stands for one distinct key, so duplicated rows are scored once.
        distinct, self._first, self._slot = np.unique(
            key_array(keys), return_index=True, return_inverse=True
        )
        # Rows that lack the same labels share one entry of `_lacking`.
        self._lacking = [frozenset(labels)]
        self._lack = np.zeros(len(distinct), np.intp)
        entries = [np.empty((3, 0), np.int32)]
        for number, shard in enumerate(shards if len(distinct) else []):
            slots = np.searchsorted(distinct, shard.keys).clip(max=len(distinct) - 1)
            offsets = np.flatnonzero(distinct[slots] == shard.keys)
            self._note(slots[offsets], shard.labels)
            entries.append(np.array([slots[offsets], [number] * len(offsets), offsets], np.int32))
        merged = np.concatenate(entries, axis=1)
        self._entry_slot, self._entry_shard, self._entry_offset = merged[:, merged[0].argsort()]

    def misses(self) -> list[Misses]:
        return [
            Misses(
                np.sort(self._first[self._lack == n]),
                tuple(filter(lacking.__contains__, self.labels)),
            )
            for n in np.unique(self._lack)
            if (lacking := self._lacking[n])
        ]

    def seconds(self) -> float | None:
        """What these cells cost to score, if that is known for all of them."""
        total, wanted = 0.0, set(self.labels)
        for number, rows in zip(*np.unique(self._entry_shard, return_counts=True), strict=True):
            shard = self._shards[number]
            share = (
                rows * len(wanted.intersection(shard.labels)) / (shard.shape[0] * shard.shape[1])
            )
            if share and shard.seconds is None:
                return None
            total += float(share) * (shard.seconds or 0)
        return total

    def banked(self) -> tuple[NDArray[np.intp], tuple[str, ...]]:
        """The positions of some rows that have cells, and the labels that they all have."""
        for n in np.unique(self._lack):
            if labels := tuple(label for label in self.labels if label not in self._lacking[n]):
                return self._first[self._lack == n], labels
        return self._first[:0], ()

    def software(self) -> list[Software]:
        """Each set of releases that scored some of these rows."""
        used = (one for n in np.unique(self._entry_shard) for one in self._shards[n].software)
        return [*{tuple(sorted(releases.items())): releases for releases in used}.values()]

    def read(self, start: int = 0, stop: int | None = None) -> Values:
        """The cells of a range of rows, all of which must be present."""
        slots = self._slot[start:stop].astype(np.int32)
        if any(self._lacking[n] for n in np.unique(self._lack[slots])):
            raise LookupError("the bank lacks some of these cells")
        first = np.searchsorted(self._entry_slot, slots, "left")
        counts = np.searchsorted(self._entry_slot, slots, "right") - first
        rows = np.repeat(np.arange(len(slots)), counts)
        entries = np.arange(len(rows)) + np.repeat(first - (counts.cumsum() - counts), counts)
        numbers = self._entry_shard[entries]

        column = {label: n for n, label in enumerate(self.labels)}
        cell_shape = self._shards[numbers[0]].shape[2:]
        values = np.full((len(slots), len(column), *cell_shape), np.nan, np.float32)
        # Newest first, so that the first value written is the one left standing.
        for number in np.unique(numbers)[::-1]:
            shard, here = self._shards[number], numbers == number
            source = [n for n, label in enumerate(shard.labels) if label in column]
            target = np.array([column[shard.labels[n]] for n in source], np.intp)
            block = shard.rows(self._entry_offset[entries[here]])
            values[np.ix_(rows[here], target)] = block[:, source]
        return values

    def _note(self, slots: NDArray[np.intp], labels: Sequence[str]) -> None:
        before = self._lack[slots]
        for n in np.unique(before):
            left = self._lacking[n].difference(labels)
            if left not in self._lacking:
                self._lacking.append(left)
            self._lack[slots[before == n]] = self._lacking.index(left)


@dataclass(frozen=True)
class LooseCells:
    """Cells from outside a bank, to publish as a selection's are."""

    keys: Sequence[str]
    labels: Sequence[str]
    rows: Callable[[slice], Values]

    def read(self, start: int = 0, stop: int | None = None) -> Values:
        return self.rows(slice(start, stop))

    def software(self) -> list[Software]:
        return [software()]


Cells = Selection | LooseCells
