"""The bank: everything costly, kept by content, outside of DVC's outputs."""

import os
import uuid
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from logitbank.cache.digests import FileDigests
from logitbank.cache.errors import DamageError, ReadOnlyError
from logitbank.cache.files import (
    holds_only,
    read_sealed,
    require_replaceable,
    write_bytes,
    write_sealed,
)
from logitbank.cache.keys import KEY_LENGTH, checked_key, digest
from logitbank.cache.partition import Partition
from logitbank.cache.replies import Replies
from logitbank.cache.sharing import Lease, Origins, Register, waiting_for

FORMAT_VERSION = 1
# Of an unfinished run's record. In version 1, a student's was written only between epochs.
UNFINISHED_VERSION = 2
MARKER, IDENTITY, PROBE = "bank.json", "identity", "probe.ppm"
FOLDERS = {"cells", "digests", "locks", "origins", "projects", "replies", "runs", "unfinished"}
KEY_GLOB = "[0-9a-f]" * KEY_LENGTH


def project_home() -> Path:
    """The project's real folder, also from the temporary copy that a DVC experiment runs in."""
    return Path(os.environ.get("DVC_ROOT", "."))


def default_bank() -> Path:
    return Path(os.environ.get("LOGITBANK_BANK") or project_home() / ".logitbank")


def is_bank(root: Path) -> bool:
    return any((root / name).exists() for name in (MARKER, "cells", "runs"))


class Bank:
    """Opens the bank at `root`, or starts one there. Any number of processes may share it.

    A partition or run that is asked for is leased for as long as this object lives.
    """

    def __init__(self, root: Path | str | None = None, read_only: bool = False) -> None:
        self.root = Path(root or default_bank()).expanduser().resolve()
        self.writable = not read_only and (os.access(self.root, os.W_OK) or not is_bank(self.root))
        self.replies = Replies(self.root / "replies", self.writable)
        self.origins = Origins(self.root / "origins", self.root / "locks" / "origins")
        self.register = Register(self.root / "projects")
        self.lease = Lease(self.root / "locks")
        self._project: Path | None = None
        self._used: set[str] = set()
        self._partitions: dict[str, Partition] = {}
        try:
            read_sealed(self.root / MARKER, FORMAT_VERSION)
        except DamageError:
            if self.writable:
                self._start()

    def __reduce__(self) -> tuple[type["Bank"], tuple[Path]]:
        """Pickle only the path, so that a worker opens the bank anew and takes its own lease."""
        return Bank, (self.root,)

    def require_writable(self) -> None:
        if not self.writable:
            raise ReadOnlyError(self.root)

    def identity(self) -> str | None:
        """A random name that tells this bank from one that is later started at the same path."""
        file = self.root / IDENTITY
        if self.writable and not file.exists():
            with self.claim(digest(IDENTITY)):
                if not file.exists():
                    write_bytes(file, uuid.uuid4().hex.encode())
        return file.read_text() if file.exists() else None

    def serve(self, project: Path, identity: str | None = None) -> None:
        """Register a project, and note from now on what it uses."""
        if self.writable:
            self.register.add(project, identity)
            self._project, self._used = project, self.register.used(project) or set()

    def partition(self, fingerprint: str) -> Partition:
        return self._partition(self._in_use(fingerprint))

    def partitions(self) -> list[Partition]:
        return [
            self._partition(folder.name) for folder in sorted(self.root.glob(f"cells/{KEY_GLOB}/"))
        ]

    def compact(self, partition: Partition, since: int = 0) -> None:
        """Merge its small shards from this place on, unless another process may be reading them."""
        if self.writable and partition.has_many_shards(since):
            with self.lease.freeing() as leased:
                if partition.folder.name not in leased:
                    partition.compact(since)

    def run(self, key: str) -> Path:
        """Where the checkpoint of a finished training run is kept."""
        return self.root / "runs" / self._in_use(key)

    def unfinished(self, key: str) -> Path:
        """Where a training run saves its progress."""
        return self.root / "unfinished" / self._in_use(key)

    def kept(self, folder: str) -> list[Path]:
        """The entries of one of the bank's folders, such as `runs`."""
        return sorted(self.root.glob(f"{folder}/{KEY_GLOB}*"))

    def running(self) -> set[str]:
        """The teachers, runs and origins that other processes are using."""
        return self.lease.of_others() if self.writable else set()

    def note_origin(self, origin: str, images: Iterable[str]) -> None:
        if self.writable:
            self.lease.take(origin)
            self.origins.note(origin, images)

    def memo(self, subject: Path | str, kind: str = "") -> Path:
        """The path of a file for notes, such as digests, about a folder or a key.

        Its name starts with the digest of the folder's path, by which `retire` finds it.
        """
        key = digest(str(subject.resolve())) if isinstance(subject, Path) else subject
        return self.root / "digests" / (f"{key}-{kind}.json" if kind else f"{key}.json")

    def digests(self, folder: Path) -> FileDigests:
        return FileDigests(self.memo(folder), saves=self.writable)

    def claim(self, work: str) -> AbstractContextManager[object]:
        """Wait for any other process that is doing the same work, so it is paid for once."""
        if not self.writable:
            return nullcontext()
        lock = self.root / "locks" / checked_key(work, self.root)
        return waiting_for(lock, "another run that is doing the same work")

    def _start(self) -> None:
        ours = {MARKER, IDENTITY, PROBE, ".gitignore", *FOLDERS}
        require_replaceable(self.root, "a bank", holds_only(self.root, ours))
        for folder in filter(Path.is_dir, map(self.root.joinpath, FOLDERS)):
            ours = {path.name for path in folder.glob(f"{KEY_GLOB}*")} | {"freeing", "origins"}
            require_replaceable(folder, "part of a bank", holds_only(folder, ours))
        write_sealed(self.root / MARKER, {"format": "logitbank.bank"}, FORMAT_VERSION)
        if not (self.root / ".gitignore").exists():
            write_bytes(self.root / ".gitignore", b"*\n")

    def _partition(self, fingerprint: str) -> Partition:
        if fingerprint not in self._partitions:
            folder = self.root / "cells" / fingerprint
            lock = self.root / "locks" / fingerprint if self.writable else None
            self._partitions[fingerprint] = Partition(folder, lock, self.memo(folder))
        return self._partitions[fingerprint]

    def _in_use(self, key: str) -> str:
        checked_key(key, self.root)
        if self.writable:
            self.lease.take(key)
        if self._project and key not in self._used:
            self.register.note_use(self._project, key)
            self._used.add(key)
        return key
