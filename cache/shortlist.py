"""Shortlists: which of a row's answers can matter, and a few cells of each row in place of all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from logitbank.cache.values import Mask, Positions, Values


@dataclass(frozen=True)
class SparseCells:
    """A block of rows, with only some cells of each."""

    counts: NDArray[np.int32]  # of each row's cells
    columns: NDArray[np.int32]  # of the cells, row after row
    values: Values
    floors: Values  # for each row: no cell that is left out has a lower V

    @classmethod
    def of(cls, values: Values, kept: Mask, floors: Values) -> Self:
        columns = np.flatnonzero(kept) % kept.shape[1]
        counts = np.count_nonzero(kept, axis=1)
        return cls(counts.astype(np.int32), columns.astype(np.int32), values[kept], floors)

    @classmethod
    def joined(cls, parts: Sequence["SparseCells"]) -> Self:
        by_field = zip(*(part.arrays.values() for part in parts), strict=True)
        return cls(*map(np.concatenate, by_field))

    @property
    def arrays(self) -> dict[str, NDArray[np.generic]]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @property
    def size(self) -> int:
        return self.values.size

    @property
    def rows(self) -> Positions:
        """The row of each cell."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def __getitem__(self, rows: Positions) -> Self:
        cells = spans(self._starts[rows], self.counts[rows])
        parts = self.counts[rows], self.columns[cells], self.values[cells], self.floors[rows]
        return type(self)(*parts)

    def spread(self, width: int, absent: float) -> Values:
        """The cells as rows × `width`, with `absent` for those that are left out."""
        values = np.full((len(self.counts), width), absent, np.float32)
        values[self.rows, self.columns] = self.values
        return values

    @cached_property
    def _starts(self) -> Positions:
        return self.counts.cumsum() - self.counts


def spans(starts: Positions, counts: NDArray[np.integer]) -> Positions:
    """The `count` positions from each start on, one run after another."""
    return np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)


def joined(parts: Sequence[Values | SparseCells]) -> Values | SparseCells:
    """One block with the rows of all these, which must be all sparse or all whole."""
    sparse = [part for part in parts if isinstance(part, SparseCells)]
    whole = [part for part in parts if not isinstance(part, SparseCells)]
    return SparseCells.joined(sparse) if sparse else np.concatenate(whole)


@dataclass(frozen=True)
class Shortlist:
    """Which cells are wanted: a row's candidates, or its `top` best if all are candidates."""

    top: int | None = None
    candidates: Callable[[Positions], Mask] | None = None  # of the rows at these positions

    @property
    def settings(self) -> dict[str, int | str]:
        top: dict[str, int | str] = {"top": self.top} if self.top else {}
        return top | {"candidates": "question"} if self.candidates else top


@dataclass(frozen=True)
class Known:
    """What is known of the V of some rows × labels."""

    values: Values  # NaN where a cell has not been scored
    floors: Values  # V is at least this
    allowed: Mask
    searched: Mask  # the rows that need only their `top` best cells
    top: int

    @classmethod
    def of(cls, values: Values, floors: Values, wanted: Shortlist, positions: Positions) -> Self:
        allowed = wanted.candidates(positions) if wanted.candidates else np.ones(values.shape, bool)
        is_cut = wanted.top is not None and wanted.top < values.shape[1]
        return cls(values, floors, allowed, np.logical_and(allowed.all(1), is_cut), wanted.top or 1)

    def __getitem__(self, rows: slice) -> Self:
        cells = self.values[rows], self.floors[rows], self.allowed[rows]
        return type(self)(*cells, self.searched[rows], self.top)

    @cached_property
    def best(self) -> Values:
        """The lowest values of each row that is searched, in order. The rest is infinite."""
        best = np.full((len(self.values), self.top if self.searched.any() else 1), np.inf, "f4")
        if self.searched.any():
            # NaN is sorted last.
            lowest = np.partition(self.values[self.searched], self.top - 1)[:, : self.top]
            best[self.searched] = np.fmin(np.sort(lowest), np.inf)
        return best

    @cached_property
    def lacking(self) -> Mask:
        """The cells that are neither scored nor ruled out."""
        return self.allowed & np.isnan(self.values) & (self.floors < self.best[:, -1:])

    def counts_to_score(self) -> Positions:
        """For each row, how many of the cells on its shortlist are not yet certain."""
        counts = np.count_nonzero(self.lacking, axis=1)
        lowest = self.floors.min(1, where=self.lacking, initial=np.inf, keepdims=True)
        doubtful = np.count_nonzero((self.best > lowest) | np.isinf(self.best), axis=1)
        return np.where(self.searched, np.minimum(counts, doubtful), counts)

    def with_found(self, found: Values, floors: Values) -> Self:
        """What is known after a search. `found` is infinite where a floor ruled a cell out."""
        is_new = self.lacking & np.isfinite(found)
        raised = np.fmax(self.floors, floors[:, None], where=self.lacking, out=self.floors.copy())
        return replace(self, values=np.where(is_new, found, self.values), floors=raised)

    def news_since(self, before: "Known") -> SparseCells:
        """The cells to bank: those scored since `before`, and any up to their row's floor."""
        floors = self.floors.min(1, where=np.isnan(self.values), initial=np.inf)
        floors[~self.searched] = -np.inf
        is_new = np.isnan(before.values) & ~np.isnan(self.values)
        return SparseCells.of(self.values, is_new | (self.values <= floors[:, None]), floors)

    def shortlisted(self) -> tuple[Values, Values]:
        """The values, infinite off the shortlist, and each row's floor."""
        bars = self.best[:, -1]
        kept = self.allowed & (self.values <= bars[:, None])
        return np.where(kept, self.values, np.inf), np.where(self.searched, bars, -np.inf)
