"""What a bank knows of its users: running processes, projects, and where images came from.

An origin is a task's folder and a split, as `KEY/SPLIT`. Whatever the bank keeps of a task is
marked with its origin, or lists its images' keys. So these records lead `retire` to all of it.
"""

import logging
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from logitbank.cache.errors import DamageError
from logitbank.cache.files import read_sealed, write_sealed
from logitbank.cache.keys import digest

log = logging.getLogger(__name__)
FORMAT_VERSION = 1


def waiting_for(lock_file: Path, whom: str) -> AbstractContextManager[object]:
    """Take the lock for a `with` block, and say for whom if that means waiting."""
    lock = FileLock(lock_file)
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for %s", whom)
    return lock.acquire()


class Lease:
    """The keys that one process is using. They count only while it lives and holds their lock."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / f"{uuid.uuid4().hex}.lease"
        self._keys: set[str] = set()
        self._is_freeing = False

    def take(self, key: str) -> None:
        """Note the key as in use. It waits while another process is freeing the bank."""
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
        """The keys that other processes are using. The leases of dead ones are removed."""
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


class Register:
    """The projects that use a bank: for each, its path and all the keys that it has used."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, project: Path, identity: str | None = None) -> None:
        """Register a project. One that was at this path before is kept as `PATH@IDENTITY`."""
        note = self._note(project)
        with suppress(DamageError):
            known = read_sealed(note, FORMAT_VERSION).get("identity")
            if identity in (known, None):
                return
            if known:
                self.move(project, Path(f"{project}@{known}"))
        if not note.exists():
            self._folder.mkdir(exist_ok=True)
            note.with_suffix(".used").touch()
        write_sealed(note, {"path": str(project), "identity": identity}, FORMAT_VERSION)

    def remove(self, project: Path) -> None:
        self._note(project).unlink(missing_ok=True)
        self._note(project).with_suffix(".used").unlink(missing_ok=True)

    def move(self, old: Path, new: Path) -> None:
        self.add(new)
        self.note_use(new, *sorted(self.used(old) or ()))
        self.remove(old)

    def note_use(self, project: Path, *keys: str) -> None:
        with self._note(project).with_suffix(".used").open("a") as file:
            file.writelines(f"{key}\n" for key in keys)

    def used(self, project: Path) -> set[str] | None:
        """The keys that it has used, or None if it last ran under 0.1.0, which kept no list."""
        file = self._note(project).with_suffix(".used")
        return set(file.read_text().split()) if file.exists() else None

    def projects(self, strictly: bool = False) -> list[Path]:
        """The projects' folders. A damaged note is skipped, or with `strictly` raises."""
        found = []
        for note in sorted(self._folder.glob("*.json")):
            try:
                found.append(Path(read_sealed(note, FORMAT_VERSION)["path"]))
            except DamageError:
                if strictly:
                    raise
        return found

    def _note(self, project: Path) -> Path:
        return self._folder / f"{digest(str(project))}.json"


class Origins:
    """The keys of the images that have come from each origin."""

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
