"""A teacher's rows × labels, in memory if they are few, and otherwise read from disk by row."""

import hashlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from logitbank.cache.files import RowFile, room_for, scratch_in
from logitbank.cache.store import Store
from logitbank.cache.values import Positions, Values, inverse, row_blocks

# Gives the new values of the rows at these positions, from their old ones.
Change = Callable[[Positions, Values], Values]


class UnpackedRows:
    """Some rows of a store, decompressed into a temporary file that lasts as long as this object.

    Under a `folder`, a copy in another process, forked or pickled, reads the same file. Without
    one the file is beside the store, and has no name, so that even a killed process leaves none.
    """

    def __init__(
        self, store: Store, rows: Positions, labels: Sequence[str], array: str, folder: Path | None
    ) -> None:
        wanted, self._places = np.unique(rows, return_inverse=True)
        cleanup, parent = ExitStack(), folder or store.path.parent
        weakref.finalize(self, cleanup.close)
        with room_for(parent):
            path = cleanup.enter_context(scratch_in(parent, "rows")) / "values"
            with path.open("wb") as file:
                self._file = RowFile(path, [len(labels)])
                if not folder:
                    cleanup.close()
                for _, values in store.read_by_chunk(wanted, labels, array):
                    file.write(np.ascontiguousarray(values).data)

    def __getitem__(self, rows: Positions) -> Values:
        return self._file[self._places[rows]]


class ShortlistedRows:
    """Some rows of a store with a shortlist, whose few cells stay in memory."""

    def __init__(self, store: Store, rows: Positions, labels: Sequence[str], array: str) -> None:
        self._cells, self._width = store.sparse()[rows], len(store.labels)
        self._columns, self._is_loss = np.array(store.columns(labels)), array == "loss"

    def __getitem__(self, rows: Positions) -> Values:
        loss = self._cells[rows].spread(self._width, np.inf).take(self._columns, axis=1)
        return loss if self._is_loss else inverse(loss)


def unpacked(
    store: Store, rows: Positions, labels: Sequence[str], array: str, folder: Path | None = None
) -> UnpackedRows | ShortlistedRows:
    """A reader of these rows of the store, whose index n gives the row `rows[n]`."""
    if "top" in store.shortlist:
        return ShortlistedRows(store, rows, labels, array)
    return UnpackedRows(store, rows, labels, array, folder)


class Reader(Protocol):
    def __getitem__(self, rows: Positions, /) -> Values: ...


@dataclass(frozen=True)
class Streamed:
    """A matrix that is read from disk once it is opened. Until then it can go to a worker."""

    shape: tuple[int, int]
    open: Callable[[], Reader]

    def __len__(self) -> int:
        return self.shape[0]


Matrix = Values | Streamed


def matrix_of(store: Store, keys: Sequence[str], labels: Sequence[str], array: str) -> Matrix:
    if len(row_blocks(len(keys), len(labels))) <= 1:
        return store.read(keys, labels, array)
    store.columns(labels)
    rows = partial(unpacked, store, store.positions(keys), labels, array)
    return Streamed((len(keys), len(labels)), rows)


def reader(matrix: Matrix) -> Reader:
    """An object that gives rows by position. A streamed matrix stays unpacked while it lives."""
    return matrix.open() if isinstance(matrix, Streamed) else matrix


def blocks(matrix: Matrix) -> Iterator[Values]:
    """The matrix in blocks of rows, in order."""
    rows = reader(matrix)
    for block in row_blocks(*matrix.shape):
        yield rows[np.r_[block]]


def whole(matrix: Matrix) -> Values:
    return reader(matrix)[np.arange(len(matrix))] if isinstance(matrix, Streamed) else matrix


def changed(matrix: Matrix, change: Change) -> Matrix:
    """The matrix with `change` applied, which must treat each row by itself."""
    if isinstance(matrix, Streamed):
        return Streamed(matrix.shape, partial(_Changed, matrix, change))
    return change(np.arange(len(matrix)), matrix)


def matrix_digest(matrix: Matrix, before: bytes = b"") -> str:
    """The SHA-256 of `before` and the values."""
    digest = hashlib.sha256(before)
    for values in blocks(matrix):
        digest.update(np.ascontiguousarray(values).data)
    return digest.hexdigest()


class _Changed:
    def __init__(self, matrix: Streamed, change: Change) -> None:
        self._rows, self._change = matrix.open(), change

    def __getitem__(self, rows: Positions) -> Values:
        return self._change(rows, self._rows[rows])
