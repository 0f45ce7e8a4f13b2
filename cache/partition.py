"""All the cells that one teacher has scored."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from logitbank.cache.errors import DamageError, ReadOnlyError
from logitbank.cache.files import read_sealed, write_sealed
from logitbank.cache.keys import key_array
from logitbank.cache.selection import Selection
from logitbank.cache.shard import NAME, Batch, Values, place_of
from logitbank.cache.software import Software, software

FORMAT_VERSION = 1
log = logging.getLogger(__name__)


class Shelf:
    """A folder of batches. They are the truth; the ledger is there to notice a lost one."""

    def __init__(self, folder: Path, lock: Path | None) -> None:
        """Without a lock it can only be read."""
        self.folder, self._writable = folder, lock is not None
        self._ledger = folder / "ledger.json"
        self._lock = FileLock(lock) if lock else nullcontext()
        self._opened: dict[Path, Batch] = {}

    def add(
        self,
        keys: Sequence[str],
        labels: Sequence[str],
        values: Values,
        origin: str,
        seconds: float | None = None,
        scored_with: list[Software] | None = None,
    ) -> None:
        """Keep a block of cells. Where one is here already, the earlier value stays in force."""
        if not self._writable:
            raise ReadOnlyError(self.folder)
        made = origin, seconds, [software()] if scored_with is None else scored_with
        with self._lock:
            place = max(map(place_of, self._paths()), default=0) + 1
            Batch.write(self.folder, place, key_array(keys), labels, values, *made)
            self._write_ledger()

    def select(self, keys: Sequence[str], labels: Sequence[str]) -> Selection:
        return Selection(self.batches(), keys, labels)

    def batches(self) -> list[Batch]:
        """The whole batches, oldest first. Damaged ones are dropped, to be scored again."""
        with self._lock:
            problems = list(self.problems())
            if problems and self._writable:
                for problem in problems:
                    log.warning("Mending the bank: %s", problem.finding)
                for path in set(self._paths()) - self._opened.keys():
                    path.unlink()
                self._write_ledger()
            return [self._opened[path] for path in self._paths() if path in self._opened]

    def problems(self) -> Iterator[DamageError]:
        paths = set(self._paths())
        if paths or self._ledger.exists():
            try:
                names = read_sealed(self._ledger, FORMAT_VERSION)["batches"]
                paths.update(self.folder / name for name in names)
            except DamageError as problem:
                yield problem
        for path in sorted(paths):
            try:
                if path not in self._opened or not path.exists():
                    self._opened[path] = Batch.open(path)
            except DamageError as problem:
                yield problem

    def discard(self, unwanted: Callable[[Batch], NDArray[np.bool_]]) -> None:
        """Remove the rows that `unwanted` marks in each batch."""
        with self._lock:
            for batch in self.batches():
                kept = np.flatnonzero(~unwanted(batch))
                if len(kept) == len(batch.keys):
                    continue
                if len(kept):
                    seconds = batch.seconds and batch.seconds * len(kept) / len(batch.keys)
                    cells = batch.keys[kept], batch.labels, batch.rows(kept)
                    made = batch.origin, seconds, batch.software
                    Batch.write(self.folder, place_of(batch.path), *cells, *made)
                self._write_ledger(without=[batch.path])
                batch.path.unlink()

    def _paths(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("*") if NAME.fullmatch(path.name))

    def _write_ledger(self, without: Iterable[Path] = ()) -> None:
        names = sorted(path.name for path in set(self._paths()).difference(without))
        write_sealed(self._ledger, {"batches": names}, FORMAT_VERSION)
