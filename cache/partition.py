"""All the cells that one teacher has scored."""

import logging
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from logitbank.cache.digests import FileDigests
from logitbank.cache.errors import DamageError, ReadOnlyError
from logitbank.cache.files import read_sealed, write_sealed
from logitbank.cache.keys import key_array
from logitbank.cache.selection import Selection
from logitbank.cache.shard import NAME, Shard, digest_in, place_of
from logitbank.cache.shortlist import Shortlist, SparseCells, joined
from logitbank.cache.software import Software, software
from logitbank.cache.values import Mask, Positions, Values

# A manifest is of version 1 until the partition has a sparse shard, which 0.1.0 would misread.
FORMAT_VERSION = 2
# Shards are merged up to this many values, once that would do away with so many files.
MERGED_VALUES, WORTH_MERGING = 2**22, 64
log = logging.getLogger(__name__)


class Partition:
    """A folder of shards. Its manifest lists them only so that a lost one is noticed."""

    def __init__(self, folder: Path, lock: Path | None, memo: Path) -> None:
        """A partition without a `lock` is read-only. `memo` keeps its shards' digests."""
        self.folder, self._writable, self._memo = folder, lock is not None, memo
        self._manifest = folder / "ledger.json"
        self._lock = FileLock(lock) if lock else nullcontext()
        self._opened: dict[str, Shard] = {}
        self._version = 1

    def add(
        self,
        keys: Sequence[str],
        labels: Sequence[str],
        cells: Values | SparseCells,
        origin: str,
        seconds: float | None = None,
        scored_with: list[Software] | None = None,
    ) -> int:
        """Keep a block of cells, and give its place. An earlier value of a cell stays in force."""
        if not self._writable:
            raise ReadOnlyError(self.folder)
        made = origin, seconds, [software()] if scored_with is None else scored_with
        with self._lock:
            if isinstance(cells, SparseCells) and self._version < FORMAT_VERSION:
                self._version = FORMAT_VERSION
                self._write_manifest()
            place = max(map(place_of, self._names()), default=0) + 1
            Shard.write(self.folder, place, key_array(keys), labels, cells, *made)
            self._write_manifest()
        return place

    def adopt(
        self,
        keys: Sequence[str],
        labels: Sequence[str],
        chunks: Iterable[tuple[list[str], Values | SparseCells]],
        origin: str,
        scored_with: list[Software],
        shortlist: Shortlist | None = None,
    ) -> None:
        """Add the rows that the partition lacks any cell of. If none, `chunks` is not read."""
        misses = self.select(keys, labels, shortlist).misses()
        if not (lacking := {keys[n] for miss in misses for n in miss.positions}):
            return
        for chunk_keys, cells in chunks:
            if wanted := [n for n, key in enumerate(chunk_keys) if key in lacking]:
                block = [chunk_keys[n] for n in wanted], labels, cells[np.array(wanted)]
                self.add(*block, origin, scored_with=scored_with)

    def select(
        self, keys: Sequence[str], labels: Sequence[str], shortlist: Shortlist | None = None
    ) -> Selection:
        return Selection(self.shards(), keys, labels, shortlist)

    def shards(self) -> list[Shard]:
        """The whole shards, oldest first. Damaged ones are dropped, to be scored again."""
        with self._lock, FileDigests(self._memo, self._writable, forgets=True) as digests:
            problems = list(self._problems(digests))
            if problems and self._writable:
                for problem in problems:
                    log.warning("Mending the bank: %s", problem.finding)
                self._drop(set(self._names()) - self._opened.keys())
            return list(self._opened.values())

    def problems(self) -> list[DamageError]:
        """Each damaged or missing file, found by reading every byte."""
        with self._lock:
            return list(self._problems(FileDigests(None)))

    def discard(self, unwanted: Callable[[Shard], Mask]) -> None:
        """Remove the rows that `unwanted` marks in each shard."""
        with self._lock:
            shards = self.shards()
            marks = ((shard.path.name, unwanted(shard)) for shard in shards)
            kept = {name: np.flatnonzero(~mark) for name, mark in marks if mark.any()}
            self._rewrite(_runs(shards, kept), kept)

    def has_many_shards(self, since: int = 0) -> bool:
        """Whether enough shards lie from this place on for `compact` to help, by names alone."""
        return sum(place_of(name) >= since for name in self._names()) > WORTH_MERGING

    def compact(self, since: int = 0) -> None:
        """Merge the small shards from this place on, if worthwhile. Nobody may be reading them."""
        with self._lock:
            shards = self.shards()
            names = {shard.path.name for shard in shards if place_of(shard.path.name) >= since}
            runs = [run for run in _runs(shards, names) if len(run) > 1]
            if sum(len(run) - 1 for run in runs) >= WORTH_MERGING:
                self._rewrite(runs, {})

    def _rewrite(self, runs: list[list[Shard]], kept: Mapping[str, Positions]) -> None:
        """Each run becomes one shard, without the rows that `kept` leaves out of those it names.

        The old ones go last, so a crash leaves some cells twice and none lost.
        """
        written = {_merged(self.folder, run, kept) for run in runs}
        if old := {shard.path.name for run in runs for shard in run} - written:
            self._drop(old)

    def _drop(self, names: set[str]) -> None:
        self._write_manifest(without=names)
        for name in sorted(names):
            (self.folder / name).unlink()

    def _problems(self, digests: FileDigests) -> Iterator[DamageError]:
        names, before, self._opened = self._names(), self._opened, {}
        if names or self._manifest.exists():
            try:
                for name in sorted(set(self._listed()) - set(names)):
                    yield DamageError(self.folder / name, "is missing")
            except DamageError as problem:
                yield problem
        for name in names:
            path = before[name].path if name in before else self.folder / name
            try:
                if digests.of(path) != digest_in(name):
                    raise DamageError(path)
                self._opened[name] = before.get(name) or Shard.open(path)
            except DamageError as problem:
                yield problem
        if any(shard.is_sparse for shard in self._opened.values()):
            self._version = FORMAT_VERSION

    def _listed(self) -> list[str]:
        return read_sealed(self._manifest, FORMAT_VERSION)["batches"]

    def _names(self) -> list[str]:
        """The names of the shards, oldest first. Paths would take long to make and to sort."""
        found = os.listdir(self.folder) if self.folder.is_dir() else []  # noqa: PTH208
        return sorted(filter(NAME.fullmatch, found))

    def _write_manifest(self, without: Collection[str] = ()) -> None:
        # Another process may have raised the version since this one last held the lock.
        with suppress(DamageError):
            on_disk = read_sealed(self._manifest, FORMAT_VERSION)["format_version"]
            self._version = max(self._version, on_disk)
        names = [name for name in self._names() if name not in without]
        write_sealed(self._manifest, {"batches": names}, self._version)


def _runs(shards: Sequence[Shard], names: Collection[str]) -> list[list[Shard]]:
    """The named shards, in runs that can be merged. Only neighbours are, to keep their order."""
    runs: list[list[Shard]] = []
    size, last = 0, None
    for shard in shards:
        alike = [shard.labels, shard.origin, shard.software, shard.seconds is None, shard.shape[1:]]
        values = math.prod(shard.shape) + shard.keys.nbytes // 4
        if shard.path.name not in names:
            last = None
        elif alike == last and size + values <= MERGED_VALUES:
            runs[-1].append(shard)
            size += values
        else:
            runs.append([shard])
            size, last = values, alike
    return runs


def _merged(folder: Path, run: list[Shard], kept: Mapping[str, Positions]) -> str | None:
    """Write a run's rows as one shard, if any are left, and give its name."""
    chosen = ((shard, kept.get(shard.path.name, np.arange(len(shard.keys)))) for shard in run)
    if not (parts := [(shard, rows) for shard, rows in chosen if len(rows)]):
        return None
    keys = np.concatenate([shard.keys[rows] for shard, rows in parts])
    cells, first = joined([shard.cells(rows) for shard, rows in parts]), run[0]
    if not first.is_sparse:
        earliest = np.sort(np.unique(keys, return_index=True)[1])
        keys, cells = keys[earliest], cells[earliest]
    seconds = sum((shard.seconds or 0) * len(rows) / len(shard.keys) for shard, rows in parts)
    made = first.origin, None if first.seconds is None else seconds, first.software
    return Shard.write(folder, place_of(first.path.name), keys, first.labels, cells, *made).name
