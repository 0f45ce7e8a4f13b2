"""File digests, remembered so that unchanged gigabytes are not read again."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol, Self

from logitbank.cache.errors import DamageError, LogitbankError
from logitbank.cache.files import read_sealed, write_sealed
from logitbank.cache.keys import digest, file_digest

FORMAT_VERSION = 1
# A second write within one tick of the file system's clock would leave the ctime as it was.
SETTLED_NS = 2_000_000_000


class FileDigests:
    """The digests of one folder's files, kept in `memo` when the `with` block ends.

    Size and mtime can be restored after an edit. The ctime cannot, so it is part of the key.
    """

    def __init__(self, memo: Path | None, saves: bool = True, forgets: bool = False) -> None:
        """With `forgets`, the memo keeps only the files that were asked about this time."""
        self._memo, self._forgets = memo if saves else None, forgets
        self._known: dict[str, str] = {}
        self._met: dict[str, str] = {}
        if memo:
            with suppress(DamageError):
                self._known = read_sealed(memo, FORMAT_VERSION)["digests"]

    def of(self, path: Path) -> str:
        """The file's SHA-256."""
        return self.remembered(path, file_digest)

    def remembered(self, path: Path, make: Callable[[Path], str], *kind: object) -> str:
        """The digest that `make` gives, which is called only for a new or changed file."""
        stat = path.stat()
        times = stat.st_mtime_ns, stat.st_ctime_ns
        state = digest([str(path), stat.st_ino, stat.st_size, *times, *kind])
        settled = time.time_ns() - stat.st_ctime_ns > SETTLED_NS
        found = self._known.get(state) or self._met.get(state) or make(path)
        if found and settled:
            self._met[state] = found
        return found

    def recalled(self, path: Path, *kind: object) -> str:
        """What `remembered` gives if it need not read the file, and otherwise nothing."""
        return self.remembered(path, lambda _: "", *kind)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        digests = self._met if self._forgets else self._known | self._met
        if self._memo and digests != self._known:
            # A memo that a full disk has no room for costs only time.
            with suppress(LogitbankError):
                write_sealed(self._memo, {"digests": digests}, FORMAT_VERSION)


class DigestMemo(Protocol):
    """Whatever remembers digests between runs, as a bank does."""

    def digests(self, folder: Path) -> FileDigests: ...
