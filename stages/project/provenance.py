"""Where this copy of a project has been: its homes, its banks, and its tasks' folders.

A bank knows what it has from each folder. This is the other half of what `retire` needs, and it
outlives work/ and a move.
"""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Self

from filelock import FileLock

from logitbank.cache.bank import Bank
from logitbank.cache.files import read_json, read_sealed, write_bytes, write_sealed
from logitbank.stages.project.layout import PROVENANCE, WORK

FORMAT_VERSION = 1
RECORD = PROVENANCE / "record.json"
# Where release 0.1.0 listed a project's banks.
FIRST_BANK_LIST = WORK / "banks.json"


@dataclass
class Provenance:
    """The record in .provenance/, which Git and DVC leave alone."""

    homes: list[str] = field(default_factory=list)
    # The path of each, from the project's folder if it lies inside, and the identities met there.
    banks: dict[str, list[str]] = field(default_factory=dict)
    folders: dict[str, list[str]] = field(default_factory=dict)  # by the task's name
    # The extent of each retirement that has been carried out in this copy, by the task's name.
    retired: dict[str, str] = field(default_factory=dict)
    identity: str = ""  # tells it from another project that is later started at the same path
    # By the name of a retired task, one digest for all the images of each of its splits.
    image_sets: dict[str, list[str]] = field(default_factory=dict)
    # The banks that commands were run on by hand, each with the folders of the tasks given.
    banks_by_hand: dict[str, list[str]] = field(default_factory=dict)
    # What those commands wrote, by the digest of its content: its `paths` and its rows' `origins`.
    outputs: dict[str, dict[str, list[str]]] = field(default_factory=dict)

    @classmethod
    def of(cls, home: Path) -> Self:
        found = cls()
        if (home / RECORD).exists():
            record = read_sealed(home / RECORD, FORMAT_VERSION)
            found = cls(**{f.name: record[f.name] for f in fields(cls) if f.name in record})
        if (home / FIRST_BANK_LIST).exists():
            found.banks = {path: [] for path in read_json(home / FIRST_BANK_LIST)} | found.banks
        return found

    @classmethod
    @contextmanager
    def editing(cls, home: Path) -> Iterator[Self]:
        ignored = home / PROVENANCE / ".gitignore"
        if not ignored.exists():
            write_bytes(ignored, b"*\n")
        with FileLock(home / PROVENANCE / "lock"):
            provenance = cls.of(home)
            yield provenance
            if provenance != cls.of(home) or (home / FIRST_BANK_LIST).exists():
                write_sealed(home / RECORD, asdict(provenance), FORMAT_VERSION)
                (home / FIRST_BANK_LIST).unlink(missing_ok=True)

    def add_bank(self, bank: Bank, home: Path) -> None:
        """Note the bank, register the project with it, and tell it if the project has moved."""
        self.identity = self.identity or uuid.uuid4().hex[:8]
        bank.serve(home, self.identity)
        _add(self.homes, str(home))
        # The project's own bank is noted by its place in it, so that a copy cleans its own.
        inside = bank.root.is_relative_to(home)
        identities = self.banks.setdefault(noted_path(home, bank.root), [])
        if not inside and (identity := bank.identity()):
            _add(identities, identity)
        if bank.writable:
            for old in bank.register.projects():
                ran_under_first_release = inside and bank.register.used(old) is None
                path = str(old).removesuffix(f"@{self.identity}")
                if not old.exists() and (path in self.homes or ran_under_first_release):
                    _add(self.homes, path)
                    bank.register.move(old, home)

    def add_tasks(self, folders: Mapping[str, Path]) -> None:
        for name, folder in folders.items():
            _add(self.folders.setdefault(name, []), str(folder))

    def add_bank_by_hand(self, path: str, task: Path) -> None:
        _add(self.banks_by_hand.setdefault(path, []), str(task))

    def add_output(self, path: str, content: str, origins: Iterable[str]) -> None:
        """Note what a command wrote, in place of whatever was noted at its path."""
        for note in self.outputs.values():
            note["paths"] = [other for other in note["paths"] if other != path]
        note = self.outputs.setdefault(content, {"paths": [], "origins": []})
        note["paths"].append(path)
        note["origins"] = sorted({*note["origins"], *origins})

    def add_image_sets(self, name: str, digests: Iterable[str]) -> None:
        self.image_sets[name] = sorted({*self.image_sets.get(name, ()), *digests})

    def places(self, name: str, path: str) -> set[str]:
        """Every folder that a task has been in, under any name that it has had."""
        folders = {*self.folders.get(name, ())}
        folders.update(str(Path(home, Path(path).expanduser())) for home in self.homes)
        linked = list(map(set, self.folders.values()))
        while more := [group for group in linked if group & folders and not group <= folders]:
            folders.update(*more)
        return folders


def noted_path(home: Path, path: Path) -> str:
    """The path from the project's folder if it lies inside, so that the project can move."""
    return str(path.relative_to(home) if path.is_relative_to(home) else path)


def _add(listed: list[str], item: str) -> None:
    if item not in listed:
        listed.append(item)
