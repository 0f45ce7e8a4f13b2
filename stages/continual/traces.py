"""Finding all that was made from a task's images, in every version and place that they have had."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from logitbank.cache.bank import FOLDERS, Bank
from logitbank.cache.files import abandoned_in
from logitbank.cache.keys import KEY, KEY_LENGTH, key_array
from logitbank.cache.shard import Shard

KEY_OR_ORIGIN = re.compile(rf"{KEY.pattern}(?:/[a-z]+)?".encode())


def names_in(file: Path) -> set[str]:
    """The keys and origins in a file. A file's whole digest starts with its key."""
    return {name.decode() for name in set(KEY_OR_ORIGIN.findall(file.read_bytes()))}


# The first two are rewritten, and the others hold nothing of a task. Any new folder is searched.
NOT_SEARCHED = {"cells", "origins", "locks", "projects"}


@dataclass(frozen=True)
class Trace:
    """The origins and keys of what is to go. What has a `live` key is needed elsewhere."""

    origins: frozenset[str]
    keys: frozenset[str]
    live: frozenset[str]

    def followed_through(self, banks: list[Bank]) -> "Trace":
        """With what the banks know: earlier versions of the images, and copies of the task."""
        origins, keys = set(self.origins), set(self.keys)
        for bank in banks:
            for origin in origins:
                keys |= bank.origins.images(origin)
            for memo in self._memos(bank):
                keys |= names_in(memo)
        keys -= self.live
        for bank in banks:
            images = {origin: bank.origins.images(origin) for origin in bank.origins}
            origins.update(origin for origin, own in images.items() if own and own <= keys)
        for shard in chain.from_iterable(map(shards_in, banks)):
            if shard.origin in origins:
                keys.update(key.decode() for key in shard.keys)
        return Trace(frozenset(origins), frozenset(keys - self.live), self.live)

    def is_in(self, path: Path) -> bool:
        """Whether a file names any of it. A folder's JSON files describe its other ones."""
        files = path.rglob("*.json") if path.is_dir() else [path]
        return any(not self._names.isdisjoint(names_in(f)) for f in files if f.is_file())

    def rows_of(self, shard: Shard) -> NDArray[np.bool_]:
        found = np.searchsorted(self._sorted_keys, shard.keys).clip(max=len(self._sorted_keys) - 1)
        return self._sorted_keys[found] == shard.keys

    def count_rows(self, bank: Bank) -> int:
        return sum(int(self.rows_of(shard).sum()) for shard in shards_in(bank))

    def files_in(self, bank: Bank) -> Iterator[Path]:
        """Half-written files, digests, replay buffers, adapters and replies."""
        yield from abandoned_in(bank.root)
        yield from (memos := self._memos(bank))
        for folder in sorted(FOLDERS - NOT_SEARCHED):
            yield from (p for p in bank.kept(folder) if p not in memos and self.is_in(p))

    def records_in(self, bank: Bank) -> list[str]:
        """The origins whose records still list some of the images."""
        return [origin for origin in bank.origins if self.is_in(bank.origins.file(origin))]

    @cached_property
    def _names(self) -> frozenset[str]:
        return self.keys | self.origins

    @cached_property
    def _sorted_keys(self) -> NDArray[np.bytes_]:
        return key_array(["", *sorted(self.keys)])

    def _memos(self, bank: Bank) -> list[Path]:
        folders = {origin.partition("/")[0] for origin in self.origins}
        return [memo for memo in bank.kept("digests") if memo.name[:KEY_LENGTH] in folders]


def shards_in(bank: Bank) -> Iterator[Shard]:
    return (shard for partition in bank.partitions() for shard in partition.shards())
