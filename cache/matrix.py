"""A teacher's rows × labels, which are in memory if they are few, and else read as needed."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from logitbank.cache.store import Store
from logitbank.cache.unpacked import unpacked
from logitbank.cache.values import Positions, Values, row_blocks

# Of the new values of the rows at these positions, from their old ones.
Change = Callable[[Positions, Values], Values]


class Reader(Protocol):
    def __getitem__(self, rows: Positions, /) -> Values: ...


@dataclass(frozen=True)
class Streamed:
    """It holds no values and no file, and can be sent to a worker."""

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
    """A streamed matrix is unpacked for as long as this is kept."""
    return matrix.open() if isinstance(matrix, Streamed) else matrix


def blocks(matrix: Matrix) -> Iterator[Values]:
    """All the rows in order, some at a time."""
    rows = reader(matrix)
    for block in row_blocks(*matrix.shape):
        yield rows[np.r_[block]]


def whole(matrix: Matrix) -> Values:
    return reader(matrix)[np.arange(len(matrix))] if isinstance(matrix, Streamed) else matrix


def changed(matrix: Matrix, change: Change) -> Matrix:
    """`change` must treat each row by itself."""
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
