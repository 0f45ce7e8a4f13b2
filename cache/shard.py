"""One immutable file of cells: a block of rows × labels from one teacher."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save

from logitbank.cache.errors import DamageError
from logitbank.cache.files import write_bytes
from logitbank.cache.keys import KEY_LENGTH, bytes_digest, file_digest
from logitbank.cache.software import Software
from logitbank.cache.values import Values

NAME = re.compile(r"(\d{8})-([0-9a-f]{64})\.safetensors")


@dataclass(frozen=True)
class Shard:
    """Named by its place in the order of writing, and by its SHA-256."""

    path: Path
    keys: NDArray[np.bytes_]
    labels: tuple[str, ...]
    origin: str
    seconds: float | None  # that scoring it took, unless it came from a store
    software: list[Software]  # that scored it, where that is known
    shape: tuple[int, ...]

    @staticmethod
    def write(
        folder: Path,
        place: int,
        keys: NDArray[np.bytes_],
        labels: Sequence[str],
        values: Values,
        origin: str,
        seconds: float | None,
        software: list[Software],
    ) -> Path:
        about = {"labels": list(labels), "origin": origin, "seconds": seconds, "software": software}
        content = save(
            {"values": np.ascontiguousarray(values, np.float32), "keys": keys.view(np.uint8)},
            metadata={"batch": json.dumps(about)},
        )
        path = folder / f"{place:08d}-{bytes_digest(content)}.safetensors"
        write_bytes(path, content)
        return path

    @classmethod
    def open(cls, path: Path) -> Self:
        if not path.is_file():
            raise DamageError(path, "is missing")
        if file_digest(path) != path.stem.partition("-")[2]:
            raise DamageError(path)
        with safe_open(path, "numpy") as file:
            about = json.loads(file.metadata()["batch"])
            keys = file.get_tensor("keys").view(f"S{KEY_LENGTH}")
            shape = tuple(file.get_slice("values").get_shape())
        made = about["origin"], about["seconds"], about.get("software", [])
        return cls(path, keys, tuple(about["labels"]), *made, shape)

    def rows(self, positions: NDArray[np.intp]) -> Values:
        """Some rows' values, without reading the rest."""
        # safetensors puts the widest type first: the values follow the header, then the keys.
        start = self.path.stat().st_size - self.keys.nbytes - 4 * int(np.prod(self.shape))
        return np.memmap(self.path, np.float32, "r", start, self.shape)[positions]


def place_of(path: Path) -> int:
    return int(path.name.partition("-")[0])
