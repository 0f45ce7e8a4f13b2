"""An index of where some rows × labels lie among a partition's shards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np

from logitbank.cache.keys import key_array
from logitbank.cache.shard import Shard
from logitbank.cache.shortlist import Known, Shortlist, spans
from logitbank.cache.software import Software, software
from logitbank.cache.values import Positions, Values, row_blocks

Labels = tuple[str, ...]
# A shard, and the places of some rows: among those that were asked for, and in the shard.
Entry = tuple[Shard, Positions, Positions]


@dataclass(frozen=True)
class Misses:
    """Rows, by their first position in the selection, that lack cells among these labels."""

    positions: Positions
    labels: Labels
    cells: int  # to be scored
    # Whether the rows may differ in what they lack, which `Selection.known` then tells.
    is_ragged: bool = False


class Selection:
    """Some rows × labels of a partition, or just those of their cells that a `shortlist` wants.

    It takes memory for each row, but none for each cell.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        keys: Sequence[str],
        labels: Sequence[str],
        shortlist: Shortlist | None = None,
    ) -> None:
        self.keys, self.labels, self.shortlist = keys, tuple(labels), shortlist
        self._shards, self._columns = shards, cache(_columns)
        # A slot stands for one distinct key, so duplicated rows are scored once.
        distinct, self._first, self._slot = np.unique(
            key_array(keys), return_index=True, return_inverse=True
        )
        # Rows that lack the same labels, sparse shards aside, share one entry of `_lacking`.
        self._lacking = [frozenset(labels)]
        self._lack = np.zeros(len(distinct), np.intp)
        self._in_sparse, self._settled = np.zeros((2, len(distinct)), bool)
        left_by = cache(partial(_left_by, self._lacking))
        entries = [np.empty((3, 0), np.int32)]
        for number, shard in enumerate(shards if len(distinct) else []):
            slots = np.minimum(np.searchsorted(distinct, shard.keys), len(distinct) - 1)
            if not len(offsets := np.flatnonzero(distinct[slots] == shard.keys)):
                continue
            slots, before = slots[offsets], self._lack[slots[offsets]]
            if shard.is_sparse:
                self._note_sparse(shard, slots, offsets)
            else:
                for n in set(before.tolist()):
                    self._lack[slots[before == n]] = left_by(n, shard.labels)
            entries.append(np.array([slots, np.full_like(slots, number), offsets], np.int32))
        merged = np.concatenate(entries, axis=1)
        self._entry_slot, self._entry_shard, self._entry_offset = merged[:, merged[0].argsort()]

    def misses(self) -> list[Misses]:
        return self._misses

    def cell_count(self) -> int:
        """The number of cells that are wanted. A repeated row counts once."""
        width, wanted = len(self.labels), self.shortlist or Shortlist()
        counts = np.full(len(self._first), width)
        if wanted.candidates:
            for block in row_blocks(len(counts), width):
                counts[block] = wanted.candidates(self._first[block]).sum(1)
        return int(np.where(counts < width, counts, min(width, wanted.top or width)).sum())

    def seconds(self) -> float | None:
        """What these cells cost to score, if that is known for all of them."""
        total = 0.0
        for number, rows in zip(*np.unique(self._entry_shard, return_counts=True), strict=True):
            shard = self._shards[number]
            columns = np.count_nonzero(self._columns(shard.labels, self.labels) >= 0)
            share = rows * columns / (len(shard.keys) * len(shard.labels))
            if share and shard.seconds is None:
                return None
            total += float(share) * (shard.seconds or 0)
        return total

    def banked(self) -> tuple[Positions, Labels]:
        """The positions of some rows that have cells, and the labels that they all have."""
        for n in np.unique(self._lack):
            if labels := tuple(label for label in self.labels if label not in self._lacking[n]):
                return self._first[self._lack == n], labels
        if not len(first := self._first[self._in_sparse][:1]):
            return first, ()
        scored = np.flatnonzero(~np.isnan(self.known(first).values[0]))
        return first, tuple(self.labels[n] for n in scored)

    def software(self) -> list[Software]:
        """Each set of releases that scored some of these rows."""
        used = (one for n in np.unique(self._entry_shard) for one in self._shards[n].software)
        return [*{tuple(sorted(releases.items())): releases for releases in used}.values()]

    def read(self, start: int = 0, stop: int | None = None) -> Values:
        """A range of rows, all of whose cells must be present. Those off a shortlist are inf."""
        positions = np.arange(*slice(start, stop).indices(len(self.keys)))
        if self.shortlist:
            return self.known(positions).shortlisted()[0]
        values = self._values(self._entries(positions), len(positions), self.labels)
        is_doubtful = any(self._lacking[n] for n in np.unique(self._lack[self._slot[positions]]))
        if is_doubtful and np.isnan(values).any():
            raise LookupError("the bank lacks some of these cells")
        return values

    def known(self, positions: Positions, labels: Labels | None = None) -> Known:
        labels, entries = labels or self.labels, self._entries(positions)
        floors = np.full((len(positions), len(labels)), -np.inf, np.float32)
        for shard, rows, offsets in entries:
            if shard.is_sparse:
                of_rows = np.full(len(positions), -np.inf, np.float32)
                np.maximum.at(of_rows, rows, shard.sparse.floors[offsets])
                is_covered = self._columns(labels, shard.labels) >= 0
                np.maximum(floors, of_rows[:, None], where=is_covered, out=floors)
        wanted = self.shortlist or Shortlist()
        return Known.of(self._values(entries, len(positions), labels), floors, wanted, positions)

    @cached_property
    def _misses(self) -> list[Misses]:
        found = []
        for n in np.unique(self._lack):
            slots = (self._lack == n) & ~self._settled
            if not (self._lacking[n] and slots.any()):
                continue
            positions = np.sort(self._first[slots])
            labels = tuple(filter(self._lacking[n].__contains__, self.labels))
            if self.shortlist or self._in_sparse[slots].any():
                found.append(self._ragged(positions, self.labels if self.shortlist else labels))
            else:
                found.append(Misses(positions, labels, len(positions) * len(labels)))
        return [miss for miss in found if miss.cells]

    def _ragged(self, positions: Positions, labels: Labels) -> Misses:
        blocks = (positions[block] for block in row_blocks(len(positions), len(labels)))
        counts = np.concatenate([self.known(some, labels).counts_to_score() for some in blocks])
        return Misses(positions[counts > 0], labels, int(counts.sum()), is_ragged=True)

    def _note_sparse(self, shard: Shard, slots: Positions, offsets: Positions) -> None:
        """Mark the rows of a sparse shard, and settle those whose `top` best cells it has."""
        self._in_sparse[slots], wanted = True, self.shortlist
        if wanted and wanted.top and not wanted.candidates and shard.labels == self.labels:
            cells = shard.sparse[offsets]
            certain = cells.rows[cells.values <= cells.floors[cells.rows]]
            self._settled[slots[np.bincount(certain, minlength=len(slots)) >= wanted.top]] = True

    def _values(self, entries: list[Entry], height: int, labels: Labels) -> Values:
        """The entries' values, as `height` rows × labels. A cell that the bank lacks is NaN."""
        cell_shape = entries[0][0].shape[2:] if entries else ()
        values = np.full((height, len(labels), *cell_shape), np.nan, np.float32)
        # Newest first, so that the first value written is the one left standing.
        for shard, rows, offsets in reversed(entries):
            columns = self._columns(shard.labels, labels)
            if shard.is_sparse:
                cells = shard.sparse[offsets]
                wanted = np.flatnonzero(columns[cells.columns] >= 0)[::-1]
                places = rows[cells.rows[wanted]], columns[cells.columns[wanted]]
                values[places] = cells.values[wanted]
            elif shard.labels == labels:
                values[rows] = shard.rows(offsets)
            elif len(source := np.flatnonzero(columns >= 0)):
                values[np.ix_(rows, columns[source])] = shard.rows(offsets)[:, source]
        return values

    def _entries(self, positions: Positions) -> list[Entry]:
        """An entry for each shard that has some of these rows, oldest first."""
        slots = self._slot[positions].astype(np.int32)
        first = np.searchsorted(self._entry_slot, slots, "left")
        counts = np.searchsorted(self._entry_slot, slots, "right") - first
        rows, entries = np.repeat(np.arange(len(slots)), counts), spans(first, counts)
        numbers, offsets = self._entry_shard[entries], self._entry_offset[entries].astype(np.intp)
        order = np.lexsort([offsets, numbers])
        distinct, starts = np.unique(numbers[order], return_index=True)
        by_shard = zip(distinct, np.split(order, starts[1:]), strict=False)
        return [(self._shards[n], rows[found], offsets[found]) for n, found in by_shard]


def _columns(labels: Labels, among: Labels) -> Positions:
    """The column of each label, or -1."""
    column = {label: n for n, label in enumerate(among)}
    return np.array([column.get(label, -1) for label in labels], np.intp)


def _left_by(lacking: list[frozenset[str]], entry: int, labels: Labels) -> int:
    """The index in `lacking` of the set at `entry` less these labels. A new set is appended."""
    if (left := lacking[entry].difference(labels)) not in lacking:
        lacking.append(left)
    return lacking.index(left)


@dataclass(frozen=True)
class LooseCells:
    """Cells that are in no bank, such as imported ones. They are read like a `Selection`."""

    keys: Sequence[str]
    labels: Sequence[str]
    rows: Callable[[slice], Values]
    shortlist = None

    def read(self, start: int = 0, stop: int | None = None) -> Values:
        return self.rows(slice(start, stop))

    def software(self) -> list[Software]:
        return [software()]


Cells = Selection | LooseCells
