"""A store's rows, unpacked so that each can be read by itself, in any order."""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from logitbank.cache.files import scratch_in
from logitbank.cache.full_disk import room_for
from logitbank.cache.row_file import RowFile
from logitbank.cache.store import Store
from logitbank.cache.values import Positions, Values, inverse


class UnpackedRows:
    """In a file that goes when this does.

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
    """A store with a shortlist has so few cells that they stay in memory."""

    def __init__(self, store: Store, rows: Positions, labels: Sequence[str], array: str) -> None:
        self._cells, self._width = store.sparse()[rows], len(store.labels)
        self._columns, self._is_loss = np.array(store.columns(labels)), array == "loss"

    def __getitem__(self, rows: Positions) -> Values:
        loss = self._cells[rows].spread(self._width, np.inf).take(self._columns, axis=1)
        return loss if self._is_loss else inverse(loss)


def unpacked(
    store: Store, rows: Positions, labels: Sequence[str], array: str, folder: Path | None = None
) -> UnpackedRows | ShortlistedRows:
    """These rows of the store, by their place in `rows`."""
    if "top" in store.shortlist:
        return ShortlistedRows(store, rows, labels, array)
    return UnpackedRows(store, rows, labels, array, folder)
