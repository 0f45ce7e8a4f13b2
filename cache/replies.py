"""Language models' replies in the bank: a sealed JSON record for each key."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from logitbank.cache.errors import DamageError
from logitbank.cache.files import read_sealed, write_sealed
from logitbank.cache.keys import KEY_LENGTH

FORMAT_VERSION = 1
Record = dict[str, Any]


class Replies:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._used: dict[str, Record] = {}

    def get(self, key: str) -> Record | None:
        """None if it is absent or damaged."""
        with suppress(DamageError):
            record = self._used[key] = read_sealed(self._folder / f"{key}.json", FORMAT_VERSION)
            del record["format_version"]
            return record
        return None

    def put(self, key: str, record: Record) -> None:
        write_sealed(self._folder / f"{key}.json", record, FORMAT_VERSION)
        self._used[key] = record

    def adopt(self, file: Path) -> None:
        """Take in what `carried_in` wrote. It may have come from another machine."""
        with suppress(DamageError):
            for key, record in read_sealed(file, FORMAT_VERSION)["records"].items():
                if re.fullmatch(f"[0-9a-f]{{{KEY_LENGTH}}}", key) and not self.get(key):
                    self.put(key, record)

    @contextmanager
    def carried_in(self, file: Path) -> Iterator[None]:
        """Start with the file's replies, and at the end write those that were used to it."""
        self.adopt(file)
        self._used = {}
        yield
        write_sealed(file, {"records": dict(sorted(self._used.items()))}, FORMAT_VERSION)
