"""Finding all that banks hold of a task's images, in every version and place they have had."""

import re
from collections.abc import Iterator, Sequence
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
from logitbank.cache.store import Store
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.task import scan_task
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.stages.continual.retire.frozen_steps import last_frozen
from logitbank.stages.continual.retire.rollback import prepared_image_sets
from logitbank.stages.continual.step import Step, steps_of
from logitbank.stages.project.by_hand import image_sets
from logitbank.stages.project.dvc import DvcCache
from logitbank.stages.project.provenance import Provenance
from logitbank.stages.project.stage import models_in

KEY_OR_ORIGIN = re.compile(rf"{KEY.pattern}(?:/[a-z]+)?".encode())
# The first two are rewritten, and the others hold nothing of a task. Any new folder is searched.
NOT_SEARCHED = {"cells", "origins", "locks", "projects"}


def _names_in(file: Path) -> set[str]:
    """The keys and origins in a file. A file's whole digest starts with its key."""
    return {name.decode() for name in set(KEY_OR_ORIGIN.findall(file.read_bytes()))}


@dataclass(frozen=True)
class Trace:
    """The origins and keys of what is to go. What has a `live` key is needed elsewhere."""

    origins: frozenset[str]
    keys: frozenset[str]
    live: frozenset[str]

    def followed_through(self, banks: list[Bank]) -> "Trace":
        """The trace with what the banks know: the images' earlier versions, and task copies."""
        origins, keys = set(self.origins), set(self.keys)
        for bank in banks:
            for origin in origins:
                keys |= bank.origins.images(origin)
            for memo in self._memos(bank):
                keys |= _names_in(memo)
        keys -= self.live
        for bank in banks:
            images = {origin: bank.origins.images(origin) for origin in bank.origins}
            origins.update(origin for origin, noted in images.items() if noted and noted <= keys)
        for shard in chain.from_iterable(map(shards_in, banks)):
            if shard.origin in origins:
                keys.update(key.decode() for key in shard.keys)
        return Trace(frozenset(origins), frozenset(keys - self.live), self.live)

    def is_in(self, path: Path) -> bool:
        """Whether a file names any of it. A folder's JSON files describe its other ones."""
        files = path.rglob("*.json") if path.is_dir() else [path]
        return any(not self._names.isdisjoint(_names_in(f)) for f in files if f.is_file())

    def rows_of(self, shard: Shard) -> NDArray[np.bool_]:
        found = np.searchsorted(self._sorted_keys, shard.keys).clip(max=len(self._sorted_keys) - 1)
        return self._sorted_keys[found] == shard.keys

    def count_rows(self, bank: Bank) -> int:
        return sum(int(self.rows_of(shard).sum()) for shard in shards_in(bank))

    def files_in(self, bank: Bank) -> Iterator[Path]:
        """The bank's files that go: drafts, digests, replay buffers, adapters and replies."""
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


def known_keys(step: Step, splits: Sequence[str], cache: DvcCache) -> Iterator[str]:
    """The keys of the rows that stages made up, and of these splits' images in DVC's cache."""
    if step.prepared.rows_file("train").exists():
        transfer = step.transfer_features.parent.glob("transfer*.zarr")
        for path in (*step.past_stores.glob("*/*/rehearsal*.zarr"), *transfer):
            yield from Store(path).keys
    for output in cache.outputs:
        if cache.is_of(output, step.task.name, splits):
            yield from output.images


def rows_in_folder(step: Step, splits: Sequence[str], provenance: Provenance) -> list[Row]:
    """The rows of a retired task's splits, if its folder has not been deleted or reused."""
    task = scan_task(step.task_folder)
    known = {*provenance.image_sets.get(step.task.name, ()), *prepared_image_sets(step)}
    if known.isdisjoint(image_sets(task.rows)):
        return []
    return [row for row in task.rows if row.split in splits] + task.unlabelled


def buffered_images(step: Step, cache: DvcCache, banks: Sequence[Bank]) -> Iterator[str]:
    """The image keys in the step's replay buffers, which release 0.1.0 left unrecorded."""
    for output in cache.outputs:
        if cache.is_of(output, step.task.name, ["buffers"]):
            yield from output.images
    for bank in banks:
        if len(bank.register.projects()) == 1:
            for student in models_in(Checkpoint, bank.kept("runs")):
                if student.about["step"] == step.number:
                    yield from student.trained_images


def rows_left(step: Step, splits: Sequence[str]) -> Iterator[list[Row]]:
    """Each task's rows that stay when these splits of this step's task have gone.

    A step that can still run goes by its task, as its outputs may be another task's.
    """
    for other in steps_of(step.project):
        if other.number > last_frozen(step):
            yield other.project.scanned(other.task).with_unlabelled
        else:
            going = splits if other.number == step.number else ()
            yield other.rows_with_unlabelled([s for s in other.splits if s not in going])
