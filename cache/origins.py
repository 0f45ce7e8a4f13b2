"""Which images the bank has met at each origin, in every version that they have had.

An origin is a task's folder and a split, as `KEY/SPLIT`. Whatever the bank keeps of a task is
marked with its origin, or lists its images' keys. So these records lead `retire` to all of it.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from logitbank.cache.errors import DamageError
from logitbank.cache.files import read_sealed, write_sealed

FORMAT_VERSION = 1


class Origins:
    def __init__(self, folder: Path, lock: Path) -> None:
        self._folder, self._lock = folder, lock

    def note(self, origin: str, images: Iterable[str]) -> None:
        with FileLock(self._lock):
            known = self.images(origin)
            if new := set(images) - known:
                self._write(origin, known | new)

    def forget(self, origin: str, images: Iterable[str]) -> None:
        with FileLock(self._lock):
            self._write(origin, self.images(origin).difference(images))

    def images(self, origin: str) -> set[str]:
        with suppress(DamageError):
            return set(read_sealed(self.file(origin), FORMAT_VERSION)["images"])
        return set()

    def file(self, origin: str) -> Path:
        return self._folder / f"{origin.replace('/', '-')}.json"

    def __iter__(self) -> Iterator[str]:
        for file in sorted(self._folder.glob("*.json")):
            yield file.stem.replace("-", "/", 1)

    def _write(self, origin: str, images: set[str]) -> None:
        if images:
            write_sealed(self.file(origin), {"images": sorted(images)}, FORMAT_VERSION)
        else:
            self.file(origin).unlink(missing_ok=True)
