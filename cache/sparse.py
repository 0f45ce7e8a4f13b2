"""A few cells of each row, where a whole block would be mostly empty."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from logitbank.cache.values import Mask, Positions, Values


@dataclass(frozen=True)
class SparseCells:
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
        """Of each cell."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def __getitem__(self, rows: Positions) -> Self:
        cells = spans(self._starts[rows], self.counts[rows])
        parts = self.counts[rows], self.columns[cells], self.values[cells], self.floors[rows]
        return type(self)(*parts)

    def spread(self, width: int, absent: float) -> Values:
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
    """The rows of blocks that are all of one kind."""
    sparse = [part for part in parts if isinstance(part, SparseCells)]
    whole = [part for part in parts if not isinstance(part, SparseCells)]
    return SparseCells.joined(sparse) if sparse else np.concatenate(whole)
