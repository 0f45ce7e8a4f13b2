"""The bank: everything costly, kept by content, outside of DVC's outputs."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from logitbank.cache.digests import FileDigests
from logitbank.cache.errors import DamageError
from logitbank.cache.files import read_sealed, require_replaceable, write_bytes, write_sealed
from logitbank.cache.keys import KEY_LENGTH, digest
from logitbank.cache.replies import Replies
from logitbank.cache.shelf import Shelf

FORMAT_VERSION = 1
MARKER = "bank.json"
FOLDERS = {"cells", "digests", "locks", "projects", "replies", "runs", "unfinished"}
KEY = "[0-9a-f]" * KEY_LENGTH
log = logging.getLogger(__name__)


def project_home() -> Path:
    """The project's real folder, also from the temporary copy that a DVC experiment runs in."""
    return Path(os.environ.get("DVC_ROOT", "."))


def default_bank() -> Path:
    return Path(os.environ.get("LOGITBANK_BANK") or project_home() / ".logitbank")


class Bank:
    """Opens the bank at `root`, or starts one there. Any number of processes may share it."""

    def __init__(self, root: Path | str | None = None) -> None:
        self.root = Path(root or default_bank()).expanduser().resolve()
        self.replies = Replies(self.root / "replies")
        try:
            read_sealed(self.root / MARKER, FORMAT_VERSION)
        except DamageError:
            require_replaceable(self.root, {MARKER, ".gitignore", *FOLDERS}, "a bank")
            for folder in filter(Path.is_dir, map(self.root.joinpath, FOLDERS)):
                ours = {path.name for path in folder.glob(f"{KEY}*")}
                require_replaceable(folder, ours, "part of a bank")
            write_sealed(self.root / MARKER, {"format": "logitbank.bank"}, FORMAT_VERSION)
            if not (self.root / ".gitignore").exists():
                write_bytes(self.root / ".gitignore", b"*\n")

    def shelf(self, fingerprint: str) -> Shelf:
        return Shelf(self.root / "cells" / fingerprint, self.root / "locks" / fingerprint)

    def shelves(self) -> list[Shelf]:
        return [self.shelf(folder.name) for folder in sorted(self.root.glob(f"cells/{KEY}/"))]

    def run(self, key: str) -> Path:
        """Where the checkpoint of a finished training run is kept."""
        return self.root / "runs" / key

    def kept(self, folder: str) -> list[Path]:
        """What is under `runs`, `unfinished` or `replies`."""
        return sorted(self.root.glob(f"{folder}/{KEY}*"))

    def unfinished(self, key: str) -> Path:
        """Where a training run keeps its last epoch."""
        return self.root / "unfinished" / key

    def memo(self, folder: Path) -> Path:
        return self.root / "digests" / f"{digest(str(folder.resolve()))}.json"

    def digests(self, folder: Path) -> FileDigests:
        return FileDigests(self.memo(folder))

    def register(self, project: Path) -> None:
        """Note that a project uses this bank, so that another's `gc` spares its work."""
        path = str(project.resolve())
        write_sealed(
            self.root / "projects" / f"{digest(path)}.json", {"path": path}, FORMAT_VERSION
        )

    def projects(self) -> list[Path]:
        notes = sorted(self.root.glob("projects/*.json"))
        return [Path(read_sealed(note, FORMAT_VERSION)["path"]) for note in notes]

    @contextmanager
    def claim(self, work: str) -> Iterator[None]:
        """Wait for any other process that is doing the same work, so it is paid for once."""
        lock = FileLock(self.root / "locks" / work)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            log.info("Waiting for another run that is doing the same work")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()
