"""Writing files and folders so that a crash or a full disk leaves them whole or absent."""

import errno
import glob
import io
import itertools
import json
import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from logitbank.cache.errors import DamageError, LogitbankError, require_format
from logitbank.cache.keys import digest, file_digest
from logitbank.cache.threads import on_threads
from logitbank.cache.values import Positions, Values

SCRATCH_SUFFIX = ".partial"
NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
# A file system commits all the syncs that are waiting in one write to its journal.
SYNCS_AT_ONCE = 16


@contextmanager
def publishing(target: Path, sweeps: bool = True) -> Iterator[Path]:
    """Yield a path to build a file or folder at. On success it replaces `target`, by rename.

    `sweeps` is as for `scratch_in`.
    """
    # A link to a file is replaced, not followed: DVC links its outputs to objects in its cache.
    target = target.resolve() if target.is_dir() else target.parent.resolve() / target.name
    with room_for(target), scratch_in(target.parent, target.name, sweeps) as scratch:
        draft = scratch / "draft"
        yield draft
        paths = [*draft.rglob("*"), draft]
        list(on_threads(_sync, paths, min(len(paths), SYNCS_AT_ONCE)))
        _swap(draft, target)
        _sync(target.parent)


@contextmanager
def scratch_in(folder: Path, name: str, sweeps: bool = True) -> Iterator[Path]:
    """A hidden folder that goes when the block ends, or is swept up if the process is killed.

    Sweeping up earlier ones lists all of `folder`, which is too slow for each of many small files.
    """
    folder.mkdir(parents=True, exist_ok=True)
    earlier = folder.glob(f".{glob.escape(name)}.*{SCRATCH_SUFFIX}") if sweeps else ()
    for stale in filter(is_abandoned, earlier):
        shutil.rmtree(stale, ignore_errors=True)
    scratch, owner = Path(tempfile.mkdtemp(SCRATCH_SUFFIX, f".{name}.", folder)), os.getpid()
    try:
        with FileLock(scratch / "lock", thread_local=False):
            yield scratch
    finally:
        # A forked child must leave it to its parent.
        if os.getpid() == owner:
            shutil.rmtree(scratch, ignore_errors=True)


def write_bytes(path: Path, content: bytes) -> None:
    with publishing(path) as draft:
        draft.write_bytes(content)


def write_json(path: Path, value: object) -> None:
    write_bytes(path, _as_json(value))


def _as_json(value: object) -> bytes:
    return json.dumps(value, indent=2, allow_nan=False).encode() + b"\n"


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise DamageError(path, "is missing") from None
    except ValueError:
        raise DamageError(path, "is not JSON") from None


def write_sealed(path: Path, record: dict[str, Any], version: int, sweeps: bool = True) -> None:
    """Write a JSON object with its format version and a checksum of its own."""
    record = {"format_version": version, **record}
    with publishing(path, sweeps) as draft:
        draft.write_bytes(_as_json({**record, "checksum": digest(record)}))


def read_sealed(path: Path, version: int) -> dict[str, Any]:
    record = read_json(path)
    if not isinstance(record, dict):
        raise DamageError(path)
    require_format(path, record.get("format_version"), version)
    if record.pop("checksum", None) != digest(record):
        raise DamageError(path)
    return record


def write_versioned(path: Path, record: dict[str, Any], version: int) -> None:
    """Write a JSON object with its format version, for people and DVC to read."""
    write_json(path, {"format_version": version, **record})


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """The JSON object of `write_versioned`. A file that states no version is of version 1."""
    record = read_json(path)
    if not isinstance(record, dict):
        raise DamageError(path, "is not a JSON object")
    require_format(path, record.pop("format_version", 1), version)
    return record


def checked_names(files: dict[str, str], source: Path) -> dict[str, str]:
    """Return `files`, but refuse a name that leads out of the folder: `source` is not trusted."""
    for name in files:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise DamageError(source, f"names {name!r}, which lies outside its folder")
    return files


def checksums(folder: Path) -> dict[str, str]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): file_digest(path) for path in paths}


def require_checksum(path: Path, expected: str) -> None:
    if not path.is_file():
        raise DamageError(path, "is missing")
    if file_digest(path) != expected:
        raise DamageError(path)


def damaged_files(folder: Path, digests: dict[str, str]) -> Iterator[DamageError]:
    for name, expected in digests.items():
        try:
            require_checksum(folder / name, expected)
        except DamageError as problem:
            yield problem


def require_replaceable(path: Path, noun: str, is_ours: bool = False) -> None:
    """Refuse to write over `path`, unless it is an empty folder or logitbank wrote it."""
    if path.exists() and not (is_ours or holds_only(path, ())):
        raise LogitbankError(f"{path} exists and is not {noun}. Choose another path.")


def holds_only(folder: Path, names: Collection[str]) -> bool:
    return folder.is_dir() and all(p.name in names or is_litter(p) for p in folder.iterdir())


def is_litter(path: Path) -> bool:
    return path.name in (".DS_Store", "Thumbs.db") or path.name.endswith(SCRATCH_SUFFIX)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def keep_only(folder: Path, members: Collection[Path]) -> None:
    """Remove everything in the folder but these paths, which may lie at any depth."""
    for path in set(folder.glob("*")).difference(members):
        if any(member.is_relative_to(path) for member in members):
            keep_only(path, members)
        else:
            remove(path)


def share(source: Path, target: Path) -> None:
    """Give a file a second name, and make it read-only. Another disk gets a copy."""
    try:
        source.chmod(source.stat().st_mode & ~0o222)
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


def linked_files(paths: Iterable[Path]) -> list[Path]:
    """The files at or below these paths that have another name too."""
    files = (file for path in paths for file in (path, *path.rglob("*")))
    return [file for file in files if file.is_file() and file.stat().st_nlink > 1]


def unshare(path: Path) -> None:
    """Give each file here bytes of its own, so that damage to it spares its other names."""
    for file in linked_files([path]):
        with publishing(file) as draft:
            shutil.copyfile(file, draft)


def size_of(path: Path) -> int:
    files = path.rglob("*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files if file.is_file())


def is_abandoned(scratch: Path) -> bool:
    """Whether the process that was writing in this scratch folder has died."""
    # The lock is taken before anything else is written, so a folder without more may be starting.
    with suppress(Timeout, FileNotFoundError):
        if any(path.name != "lock" for path in scratch.iterdir()):
            lock = scratch / "lock"
            with FileLock(lock, blocking=False) if lock.exists() else nullcontext():
                return True
    return False


def abandoned_in(folder: Path) -> list[Path]:
    """What killed processes left half written, anywhere below a folder."""
    return sorted(filter(is_abandoned, folder.rglob(f".*{SCRATCH_SUFFIX}")))


def _swap(draft: Path, target: Path) -> None:
    # A rename cannot replace a full folder, and another run may publish between our two renames.
    for attempt in itertools.count():
        try:
            draft.replace(target)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        with suppress(FileNotFoundError):
            target.rename(draft.with_name(f"replaced-{attempt}"))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_failure(path: Path, cause: Exception) -> LogitbankError:
    return LogitbankError(
        f"{path} could not be written ({cause}). Make room on its disk and run again: "
        "finished work is kept in the bank."
    )


@contextmanager
def room_for(path: Path) -> Iterator[None]:
    """Name `path` in the error for a full disk, as the system's error names no file."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM:
            raise write_failure(path, error) from None
        raise


class ShieldedFile(io.FileIO):
    """A new file that raises a failed write only when `require_written` is called.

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


class RowFile:
    """An array of float32 in a file, read by row.

    With `np.memmap`, each page that was read would count as the process's memory, and a file that
    is cut short would crash the process.
    """

    def __init__(self, path: Path, row_shape: Sequence[int], start: int = 0) -> None:
        self._path, self._row_shape, self._start = path, row_shape, start
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __getitem__(self, rows: Sequence[int] | Positions) -> Values:
        values = np.empty((len(rows), math.prod(self._row_shape)), np.float32)
        for out, row in zip(values, np.asarray(rows).tolist(), strict=True):
            if os.preadv(self._descriptor, [out.data], self._start + row * out.nbytes) < out.nbytes:
                raise DamageError(self._path, "is cut short")
        return values.reshape(len(rows), *self._row_shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return RowFile, (self._path, self._row_shape, self._start)
