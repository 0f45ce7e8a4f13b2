"""Content hashes. Everything cached is found by one of these, never by name or position."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

KEY_LENGTH = 32


def digest(value: object) -> str:
    """128 bits of the SHA-256 of a JSON value, in hexadecimal."""
    return bytes_digest(json.dumps(value, sort_keys=True).encode())[:KEY_LENGTH]


def bytes_digest(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


def file_digest(path: Path, skip: int = 0) -> str:
    with path.open("rb") as file:
        file.seek(skip)
        return hashlib.file_digest(file, "sha256").hexdigest()


def row_key(image_key: str, question: str) -> str:
    return digest([image_key, question])


def key_array(keys: Sequence[str]) -> NDArray[np.bytes_]:
    return np.array(keys, dtype=f"S{KEY_LENGTH}")
