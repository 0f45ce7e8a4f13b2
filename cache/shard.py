"""One immutable file of cells: a block of rows × labels from one teacher."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from logitbank.cache.errors import DamageError
from logitbank.cache.files import write_bytes
from logitbank.cache.keys import KEY_LENGTH, bytes_digest, file_digest
from logitbank.cache.shortlist import SparseCells
from logitbank.cache.software import Software
from logitbank.cache.values import Positions, Values

NAME = re.compile(r"(\d{8})-([0-9a-f]{64})\.safetensors")


@dataclass(frozen=True)
class Shard:
    """A file of cells, named by its place in the order of writing and by its SHA-256."""

    path: Path
    keys: NDArray[np.bytes_]
    labels: tuple[str, ...]
    origin: str
    seconds: float | None  # that scoring it took, unless it came from a store
    software: list[Software]  # that scored it, where that is known
    shape: tuple[int, ...]  # of its values
    is_sparse: bool

    @staticmethod
    def write(
        folder: Path,
        place: int,
        keys: NDArray[np.bytes_],
        labels: Sequence[str],
        cells: Values | SparseCells,
        origin: str,
        seconds: float | None,
        software: list[Software],
    ) -> Path:
        about = {"labels": list(labels), "origin": origin, "seconds": seconds, "software": software}
        if isinstance(cells, SparseCells):
            arrays = cells.arrays
        else:
            arrays = {"values": np.ascontiguousarray(cells, np.float32)}
        content = save(arrays | {"keys": keys.view(np.uint8)}, {"batch": json.dumps(about)})
        path = folder / f"{place:08d}-{bytes_digest(content)}.safetensors"
        write_bytes(path, content)
        return path

    @classmethod
    def open(cls, path: Path) -> Self:
        """The shard at `path`. Its values are neither read nor checked yet."""
        try:
            with safe_open(path, "numpy") as file:
                about = json.loads(file.metadata()["batch"])
                keys = file.get_tensor("keys").view(f"S{KEY_LENGTH}")
                shape, names = tuple(file.get_slice("values").get_shape()), file.keys()
            made = about["origin"], about["seconds"], about.get("software", [])
            labels = _shared(tuple(about["labels"]))
        except (SafetensorError, KeyError, ValueError):
            raise _rotten(path) from None
        return cls(path, keys, labels, *made, shape, "floors" in names)

    @property
    def cell_count(self) -> int:
        return self.shape[0] if self.is_sparse else len(self.keys) * len(self.labels)

    def rows(self, positions: Positions) -> Values:
        """Some rows' values, without keeping the rest in memory."""
        return np.memmap(self.path, np.float32, "r", self._values_start, self.shape)[positions]

    @cached_property
    def sparse(self) -> SparseCells:
        self._require_whole()
        return SparseCells(**{k: v for k, v in load_file(self.path).items() if k != "keys"})

    def cells(self, positions: Positions) -> Values | SparseCells:
        return self.sparse[positions] if self.is_sparse else self.rows(positions)

    @cached_property
    def _values_start(self) -> int:
        self._require_whole()
        # safetensors puts the widest type first: the values follow the header, then the keys.
        return self.path.stat().st_size - self.keys.nbytes - 4 * int(np.prod(self.shape))

    def _require_whole(self) -> None:
        """Hash the file again, as a failing disk can alter it and leave its dates as they were."""
        if file_digest(self.path) != digest_in(self.path.name):
            raise _rotten(self.path)


def place_of(name: str) -> int:
    return int(name.partition("-")[0])


def digest_in(name: str) -> str:
    return name.partition("-")[2].removesuffix(".safetensors")


@lru_cache(maxsize=64)
def _shared(labels: tuple[str, ...]) -> tuple[str, ...]:
    """One copy of equal labels, as thousands of shards may have the same thousands of them."""
    return labels


def _rotten(path: Path) -> DamageError:
    # With a new date it is hashed at the next opening, and dropped.
    with suppress(OSError):
        os.utime(path)
    return DamageError(path)
