"""Language models' replies in the bank: a sealed JSON record for each key."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from logitbank.cache.errors import DamageError, ReadOnlyError
from logitbank.cache.files import read_sealed, write_sealed
from logitbank.cache.keys import KEY
from logitbank.cache.software import software

FORMAT_VERSION = 1
Record = dict[str, Any]


class Replies:
    def __init__(self, folder: Path, writable: bool = True) -> None:
        self._folder, self._writable = folder, writable
        self._used: dict[str, Record] = {}

    def get(self, key: str) -> Record | None:
        """None if it is absent or damaged."""
        with suppress(DamageError):
            record = self._used[key] = read_sealed(self._folder / f"{key}.json", FORMAT_VERSION)
            del record["format_version"]
            return record
        return None

    def put(self, key: str, record: Record) -> None:
        record, file = {"software": software(), **record}, self._folder / f"{key}.json"
        if self._writable:
            write_sealed(file, record, FORMAT_VERSION)
        elif not file.exists():
            raise ReadOnlyError(self._folder)
        self._used[key] = record

    def adopt(self, file: Path) -> None:
        """Take in what `carried_in` wrote. It may have come from another machine."""
        with suppress(DamageError):
            for key, record in read_sealed(file, FORMAT_VERSION)["records"].items():
                if KEY.fullmatch(key) and self._writable and not self.get(key):
                    self.put(key, {"software": None, **record})

    @contextmanager
    def carried_in(self, file: Path) -> Iterator[None]:
        """Start with the file's replies, and at the end write those that were used to it."""
        self.adopt(file)
        self._used = {}
        yield
        write_sealed(file, {"records": dict(sorted(self._used.items()))}, FORMAT_VERSION)
