"""Outputs that check themselves and can join a bank, and trained models as one kind of them."""

import logging
import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Self

from logitbank.cache.bank import Bank
from logitbank.cache.errors import DamageError, LogitbankError
from logitbank.cache.files import (
    checked_names,
    checksums,
    damaged_files,
    holds_only,
    publishing,
    read_sealed,
    require_checksum,
    require_replaceable,
    write_sealed,
)
from logitbank.cache.keys import checked_key
from logitbank.cache.software import software

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
# Where a trained model carries an encoder that came from a folder, and so has no hub name.
ENCODER_FOLDER, TEXT_ENCODER_FOLDER = "encoder", "text-encoder"


class Artifact(ABC):
    """A store, a features file or a trained model."""

    noun: ClassVar[str]  # as in "this is not a store"
    # For one that is a folder, every name that it can hold.
    members: ClassVar[frozenset[str]] = frozenset()

    @abstractmethod
    def __init__(self, path: Path | str) -> None:
        """Read the description of the artifact at `path`. Raises `DamageError` if it is damaged."""

    @classmethod
    @abstractmethod
    def is_at(cls, path: Path) -> bool:
        """Whether an artifact of this kind is at `path`, even a damaged one."""

    @abstractmethod
    def problems(self) -> Iterator[DamageError]:
        """An error for each damaged file, other than the description that was read on opening."""

    @abstractmethod
    def add_to(self, bank: Bank, origin: str, only: Collection[str] | None = None) -> None:
        """Copy into the bank what it lacks of this artifact, marked as coming from `origin`.

        With `only`, just the rows with those keys are copied, as others may be another task's.
        """

    def verify(self) -> None:
        if problem := next(self.problems(), None):
            raise problem

    @classmethod
    def whole(cls, path: Path) -> Self | None:
        """The artifact at `path`, or None if it is absent or damaged."""
        if not path.exists():
            return None
        try:
            found = cls(path)
            found.verify()
        except DamageError as problem:
            log.warning("Passing over %s that is damaged: %s", cls.noun, problem.finding)
            return None
        return found

    @classmethod
    def adopt(
        cls, path: Path, bank: Bank, origin: str = "", only: Collection[str] | None = None
    ) -> None:
        """Add the undamaged parts of the artifact at `path` to the bank, as after a `dvc pull`."""
        if bank.writable and cls.is_at(path):
            with suppress(DamageError):
                cls(path).add_to(bank, origin, only)

    @classmethod
    def require_room(cls, path: Path) -> None:
        """Raise unless `path` is free, or holds one of this kind and nothing else."""
        is_ours = cls.is_at(path) and (path.is_file() or holds_only(path, cls.members))
        require_replaceable(path, cls.noun, is_ours)


class TrainedModel(Artifact):
    """A folder of tensors, with a JSON file that describes them and has their checksums."""

    kind: ClassVar[str]  # names its JSON file
    weights: ClassVar[str]  # the name of its main file of tensors
    command: ClassVar[str]  # that writes one

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder).expanduser()
        if not self.folder.is_dir():
            raise LogitbankError(
                f"There is no {self.kind} at {folder}. Run `logitbank {self.command}`."
            )
        self.about = read_sealed(self.about_file(self.folder), FORMAT_VERSION)
        self.files = checked_names(self.about["files"], self.about_file(self.folder))
        self.run = checked_key(self.about["run"], self.about_file(self.folder))
        self.answers: list[str] = self.about["answers"]
        # The keys of the images that it has tuned on, or whose rows it keeps.
        self.trained_images: list[str] = self.about["held_images"]

    @classmethod
    def about_file(cls, folder: Path) -> Path:
        return folder / f"{cls.kind}.json"

    @classmethod
    def is_at(cls, path: Path | str) -> bool:
        return cls.about_file(Path(path).expanduser()).is_file()

    @classmethod
    def describe(cls, draft: Path, about: dict[str, Any]) -> None:
        """Write the JSON file of a model whose tensors are in `draft`, with their checksums."""
        record = {"format": f"logitbank.{cls.kind}", **about}
        record |= {"software": software(), "files": checksums(draft)}
        write_sealed(cls.about_file(draft), record, FORMAT_VERSION)

    def file(self, name: str) -> Path:
        require_checksum(self.folder / name, self.files[name])
        return self.folder / name

    def problems(self) -> Iterator[DamageError]:
        return damaged_files(self.folder, self.files)

    def add_to(self, bank: Bank, origin: str, only: Collection[str] | None = None) -> None:
        if not self.whole(bank.run(self.run)):
            self.copy_to(bank.run(self.run))

    def copy_to(self, folder: Path) -> None:
        with publishing(folder) as draft:
            self.copy_into(draft)

    def copy_into(self, draft: Path) -> None:
        draft.mkdir()
        for file in map(self.file, self.files):
            shutil.copyfile(file, draft / file.name)
        shutil.copyfile(self.about_file(self.folder), self.about_file(draft))
