"""A trained model on disk: safetensors, and a JSON file that describes and checksums them."""

import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, ClassVar

from logitbank.cache.artifact import Artifact
from logitbank.cache.bank import Bank
from logitbank.cache.errors import DamageError, LogitbankError
from logitbank.cache.files import (
    checked_names,
    checksums,
    damaged_files,
    publishing,
    read_sealed,
    require_checksum,
    write_sealed,
)
from logitbank.cache.keys import checked_key
from logitbank.cache.software import software

FORMAT_VERSION = 1
# Where a trained model carries an encoder that came from a folder, and so has no hub name.
ENCODER_FOLDER, TEXT_ENCODER_FOLDER = "encoder", "text-encoder"


class TrainedModel(Artifact):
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
        """Finish one whose tensors have been written."""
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
