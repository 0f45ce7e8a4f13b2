"""Reading single rows of an array in a file."""

import math
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from logitbank.cache.errors import DamageError
from logitbank.cache.values import Positions, Values


class RowFile:
    """Not by a memory map, whose pages would count against each process that reads them."""

    def __init__(self, path: Path, row_shape: Sequence[int], start: int = 0) -> None:
        self._path, self._row_shape, self._start = path, row_shape, start
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __getitem__(self, rows: Sequence[int] | Positions) -> Values:
        values = np.empty((len(rows), math.prod(self._row_shape)), np.float32)
        for out, row in zip(values, np.asarray(rows).tolist(), strict=True):
            if os.preadv(self._descriptor, [out.data], self._start + row * out.nbytes) < out.nbytes:
                raise DamageError(self._path, "is cut short")
        return values.reshape(len(rows), *self._row_shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return RowFile, (self._path, self._row_shape, self._start)
