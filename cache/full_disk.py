"""Writing with libraries that do not report a full disk as Python does."""

import errno
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from logitbank.cache.errors import LogitbankError

NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


def write_failure(path: Path, cause: Exception) -> LogitbankError:
    return LogitbankError(
        f"{path} could not be written ({cause}). Make room on its disk and run again: "
        "finished work is kept in the bank."
    )


@contextmanager
def room_for(path: Path) -> Iterator[None]:
    """The system's error names no file, and so does not say which disk is full."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM:
            raise write_failure(path, error) from None
        raise


class ShieldedFile(io.FileIO):
    """A new file that keeps a failed write to itself, until `require_written` is called.

    HDF5 cannot close a file after a write has failed, and then crashes the process.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self._failure: OSError | None = None

    def write(self, content: Any, /) -> int:
        whole = rest = memoryview(content).cast("B")
        try:
            while rest and not self._failure:
                rest = rest[super().write(rest) :]
        except OSError as error:
            # Its traceback would hold on to the library's buffer.
            self._failure = error.with_traceback(None)
        return len(whole)

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._failure = self._failure or error
            return size or 0

    def require_written(self) -> None:
        if self._failure:
            raise self._failure
