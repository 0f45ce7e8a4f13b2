"""Content hashes. Everything cached is found by one of these, never by name or position."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from logitbank.cache.errors import DamageError

KEY_LENGTH = 32
KEY = re.compile(f"[0-9a-f]{{{KEY_LENGTH}}}")


def digest(value: object) -> str:
    """128 bits of the SHA-256 of a JSON value, in hexadecimal."""
    return bytes_digest(json.dumps(value, sort_keys=True).encode())[:KEY_LENGTH]


def bytes_digest(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


def file_digest(path: Path, skip: int = 0) -> str:
    with path.open("rb") as file:
        file.seek(skip)
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_md5(path: Path) -> str:
    """The file's MD5, which names it in DVC's cache."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def checked_key(key: object, source: Path) -> str:
    """Return the key, but refuse any other text: it will name files, and `source` is untrusted."""
    if not (isinstance(key, str) and KEY.fullmatch(key)):
        raise DamageError(source, f"has {key!r} in place of a key")
    return key


def row_key(image_key: str, question: str) -> str:
    """The `digest` of the pair, written out because `json.dumps` is slow on a short list."""
    return bytes_digest(f"[{json.dumps(image_key)}, {json.dumps(question)}]".encode())[:KEY_LENGTH]


def question_key(question: str) -> str:
    return digest(["question", question])


def key_array(keys: Sequence[str]) -> NDArray[np.bytes_]:
    return np.array(keys, dtype=f"S{KEY_LENGTH}")
