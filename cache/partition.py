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
from logitbank.cache.shard import NAME, Shard, place_of
from logitbank.cache.software import Software, software
from logitbank.cache.values import Values

FORMAT_VERSION = 1
log = logging.getLogger(__name__)


class Partition:
    """A folder of shards. They are the truth; the manifest is there to notice a lost one."""

    def __init__(self, folder: Path, lock: Path | None) -> None:
        """Without a lock it can only be read."""
        self.folder, self._writable = folder, lock is not None
        self._manifest = folder / "ledger.json"
        self._lock = FileLock(lock) if lock else nullcontext()
        self._opened: dict[Path, Shard] = {}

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
            Shard.write(self.folder, place, key_array(keys), labels, values, *made)
            self._write_manifest()

    def adopt(
        self,
        keys: Sequence[str],
        labels: Sequence[str],
        chunks: Iterable[tuple[list[str], Values]],
        origin: str,
        scored_with: list[Software],
    ) -> None:
        """Keep those of the rows that lack a cell. `chunks` is read only if some do."""
        lacking = {keys[n] for miss in self.select(keys, labels).misses() for n in miss.positions}
        if not lacking:
            return
        for chunk_keys, values in chunks:
            if wanted := [n for n, key in enumerate(chunk_keys) if key in lacking]:
                cells = [chunk_keys[n] for n in wanted], labels, np.take(values, wanted, 0)
                self.add(*cells, origin, scored_with=scored_with)

    def select(self, keys: Sequence[str], labels: Sequence[str]) -> Selection:
        return Selection(self.shards(), keys, labels)

    def shards(self) -> list[Shard]:
        """The whole shards, oldest first. Damaged ones are dropped, to be scored again."""
        with self._lock:
            problems = list(self.problems())
            if problems and self._writable:
                for problem in problems:
                    log.warning("Mending the bank: %s", problem.finding)
                for path in set(self._paths()) - self._opened.keys():
                    path.unlink()
                self._write_manifest()
            return [self._opened[path] for path in self._paths() if path in self._opened]

    def problems(self) -> Iterator[DamageError]:
        paths = set(self._paths())
        if paths or self._manifest.exists():
            try:
                names = read_sealed(self._manifest, FORMAT_VERSION)["batches"]
                paths.update(self.folder / name for name in names)
            except DamageError as problem:
                yield problem
        for path in sorted(paths):
            try:
                if path not in self._opened or not path.exists():
                    self._opened[path] = Shard.open(path)
            except DamageError as problem:
                yield problem

    def discard(self, unwanted: Callable[[Shard], NDArray[np.bool_]]) -> None:
        """Remove the rows that `unwanted` marks in each shard."""
        with self._lock:
            for shard in self.shards():
                kept = np.flatnonzero(~unwanted(shard))
                if len(kept) == len(shard.keys):
                    continue
                if len(kept):
                    seconds = shard.seconds and shard.seconds * len(kept) / len(shard.keys)
                    cells = shard.keys[kept], shard.labels, shard.rows(kept)
                    made = shard.origin, seconds, shard.software
                    Shard.write(self.folder, place_of(shard.path), *cells, *made)
                self._write_manifest(without=[shard.path])
                shard.path.unlink()

    def _paths(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("*") if NAME.fullmatch(path.name))

    def _write_manifest(self, without: Iterable[Path] = ()) -> None:
        names = sorted(path.name for path in set(self._paths()).difference(without))
        write_sealed(self._manifest, {"batches": names}, FORMAT_VERSION)
