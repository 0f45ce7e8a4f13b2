"""A trained model on disk: safetensors, and a JSON file that describes and checksums them."""

import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

from logitbank.cache.bank import Bank
from logitbank.cache.errors import DamageError, LogitbankError
from logitbank.cache.files import (
    checked_names,
    checksums,
    publishing,
    read_sealed,
    remove,
    require_checksum,
    write_sealed,
)
from logitbank.cache.keys import checked_key
from logitbank.cache.software import software

FORMAT_VERSION = 1
log = logging.getLogger(__name__)


class Artifact:
    kind: ClassVar[str]
    command: ClassVar[str]  # that writes one

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        if not self.folder.is_dir():
            raise LogitbankError(
                f"There is no {self.kind} at {folder}. Run `logitbank {self.command}`."
            )
        self.about = read_sealed(self.about_file(self.folder), FORMAT_VERSION)
        self.files = checked_names(self.about["files"], self.about_file(self.folder))
        self.run = checked_key(self.about["run"], self.about_file(self.folder))

    @classmethod
    def about_file(cls, folder: Path) -> Path:
        return folder / f"{cls.kind}.json"

    @classmethod
    def is_at(cls, folder: Path | str) -> bool:
        return cls.about_file(Path(folder).expanduser()).is_file()

    @classmethod
    def describe(cls, draft: Path, about: dict[str, Any]) -> None:
        """Finish one whose tensors have been written."""
        record = {"format": f"logitbank.{cls.kind}", **about}
        record |= {"software": software(), "files": checksums(draft)}
        write_sealed(cls.about_file(draft), record, FORMAT_VERSION)

    @classmethod
    def whole(cls, folder: Path) -> Self | None:
        """The one in `folder`, or None if it is absent or damaged."""
        if not folder.is_dir():
            return None
        try:
            found = cls(folder)
            for problem in found.problems():
                raise problem
        except DamageError as problem:
            log.warning("Passing over a damaged %s: %s", cls.kind, problem.finding)
            return None
        return found

    @classmethod
    def adopt(cls, folder: Path, bank: Bank) -> None:
        """Take one into the bank. It may have come from another machine."""
        if bank.writable and (found := cls.whole(folder)) and not cls.whole(bank.run(found.run)):
            found.copy_to(bank.run(found.run))

    @classmethod
    def made_once(cls, bank: Bank, key: str, make: Callable[[Path], dict[str, Any]]) -> Self:
        """The one in the bank. If there is none, `make` writes its tensors and describes it."""
        with bank.claim(key):
            if kept := cls.whole(bank.run(key)):
                return kept
            bank.require_writable()
            with publishing(bank.run(key)) as draft:
                draft.mkdir()
                cls.describe(draft, {"run": key, **make(draft)})
            remove(bank.unfinished(key))
            return cls(bank.run(key))

    def file(self, name: str) -> Path:
        require_checksum(self.folder / name, self.files[name])
        return self.folder / name

    def problems(self) -> Iterator[DamageError]:
        for name in self.files:
            try:
                self.file(name)
            except DamageError as problem:
                yield problem

    def copy_to(self, folder: Path) -> None:
        with publishing(folder) as draft:
            self.copy_into(draft)

    def copy_into(self, draft: Path) -> None:
        draft.mkdir()
        for file in [*map(self.file, self.files), self.about_file(self.folder)]:
            shutil.copyfile(file, draft / file.name)
