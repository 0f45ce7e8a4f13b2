"""What running processes have in hand in a bank, so that nothing is freed under them."""

import logging
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

log = logging.getLogger(__name__)


@contextmanager
def waiting_for(lock_file: Path, whom: str) -> Iterator[None]:
    lock = FileLock(lock_file)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for %s", whom)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


class Lease:
    """A file of keys. It counts while its lock is held, so a killed process leaves none."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / f"{uuid.uuid4().hex}.lease"
        self._keys: set[str] = set()
        self._is_freeing = False

    def take(self, key: str) -> None:
        if key in self._keys or self._is_freeing:
            return
        with waiting_for(self._file.with_name("freeing"), "`gc` or `retire` to finish"):
            if not self._keys:
                lock = FileLock(self._file.with_suffix(".held"), thread_local=False)
                lock.acquire()
                weakref.finalize(self, _end, self._file, lock)
            self._keys.add(key)
            with self._file.open("a") as file:
                file.write(f"{key}\n")

    @contextmanager
    def freeing(self) -> Iterator[set[str]]:
        """Yield the keys of the other leases. None can take another until the block ends."""
        with waiting_for(self._file.with_name("freeing"), "`gc` or `retire` to finish"):
            self._is_freeing = True
            try:
                yield self.of_others()
            finally:
                self._is_freeing = False

    def of_others(self) -> set[str]:
        keys: set[str] = set()
        for file in set(self._file.parent.glob("*.lease")) - {self._file}:
            lock = FileLock(file.with_suffix(".held"))
            try:
                listed = file.read_text().split()
                lock.acquire(blocking=False)
            except Timeout:
                keys.update(listed)
            except FileNotFoundError:
                continue
            else:
                _end(file, lock)
        return keys


def _end(file: Path, lock: FileLock) -> None:
    file.unlink(missing_ok=True)
    Path(lock.lock_file).unlink(missing_ok=True)
    lock.release()
