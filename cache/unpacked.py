"""A store's rows, unpacked onto disk so that each can be read by itself, in any order."""

import os
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from logitbank.cache.files import scratch_in
from logitbank.cache.full_disk import room_for
from logitbank.cache.store import Store
from logitbank.cache.values import Values


class UnpackedRows:
    """It holds one number for each row in memory. Its file goes when it does.

    A copy in another process, forked or pickled, reads the same file.
    """

    def __init__(
        self, store: Store, keys: Sequence[str], labels: Sequence[str], array: str, folder: Path
    ) -> None:
        rows = store.positions(keys)
        wanted, self._places = np.unique(rows, return_inverse=True)
        self._width, self._descriptor = len(labels), -1
        cleanup = ExitStack()
        weakref.finalize(self, cleanup.close)
        with room_for(folder):
            self._path = cleanup.enter_context(scratch_in(folder, "rows")) / "values"
            with self._path.open("wb") as file:
                for _, values in store.read_by_chunk(wanted, labels, array):
                    file.write(np.ascontiguousarray(values).data)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> Values:
        # Not by a memory map, whose pages would count against each worker.
        if self._descriptor < 0:
            self._descriptor = os.open(self._path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
        size = 4 * self._width
        content = os.pread(self._descriptor, size, size * int(self._places[index]))
        return np.frombuffer(bytearray(content), np.float32, self._width)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_descriptor": -1}
