"""Frozen features of images, and perhaps of questions, in one HDF5 file that checks itself."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from logitbank.cache.artifact import Artifact
from logitbank.cache.bank import Bank
from logitbank.cache.digests import FileDigests
from logitbank.cache.errors import DamageError, LogitbankError, require_format
from logitbank.cache.files import RowFile, ShieldedFile, publishing
from logitbank.cache.keys import checked_key, file_digest, key_array
from logitbank.cache.selection import Cells
from logitbank.cache.software import Software
from logitbank.cache.values import Values

FORMAT_VERSION = 1
# HDF5 checksums little of its own structure, so its user block holds a SHA-256 of all the rest.
USER_BLOCK = 512
MAGIC = b"logitbank.features"
HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
LABELS, QUESTION_LABELS = ("patches",), ("question",)
CHUNK_IMAGES = 64
# A stage opens one file for each of its runs, and checks it once.
_checked = FileDigests(None)


@dataclass(frozen=True)
class QuestionCells:
    """A text encoder's features of some questions, to be written beside those of the images."""

    cells: Cells
    encoder: Mapping[str, Any]
    fingerprint: str


class Features(Artifact):
    """Patch features by image key. They are read as they are needed."""

    noun = "a features file"

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        if not self.path.is_file():
            raise DamageError(self.path, "is missing")
        block = _user_block(self.path)
        if block != _block_with(_checked.remembered(self.path, _content_digest)):
            _require_version(self.path)
            raise DamageError(self.path)
        self.checksum = block.split()[2].decode()
        with open_hdf5(self.path) as file:
            self.encoder: dict[str, Any] = json.loads(file.attrs["encoder"])
            self.fingerprint = checked_key(file.attrs["fingerprint"], self.path)
            self.software: list[Software] = json.loads(file.attrs.get("software", "[]"))
            self.keys: list[str] = file["image"].asstr()[:].tolist()
            patches = file["patches"]
            self.patches, self.width = map(int, patches.shape[1:])
            self._values = RowFile(self.path, patches.shape[1:], patches.id.get_offset())
            # The text encoder's description, and its features by question key, if there is one.
            self.text: dict[str, Any] = json.loads(file.attrs.get("text", "{}"))
            self.questions: dict[str, Values] = {}
            if self.text:
                checked_key(self.text["fingerprint"], self.path)
                asked = file["question"].asstr()[:], file["question_features"][:]
                self.questions = dict(zip(*asked, strict=True))
        self._position = {key: n for n, key in enumerate(self.keys)}
        self._means: dict[str, Values] = {}  # of the images that have been asked for

    @classmethod
    def is_at(cls, path: Path) -> bool:
        if not path.is_file():
            return False
        _require_version(path)
        with path.open("rb") as file:
            start = file.read(USER_BLOCK + len(HDF5_MAGIC))
        hashed = start[USER_BLOCK:] == HDF5_MAGIC and re.search(rb" [0-9a-f]{64}\n", start)
        return bool(hashed) or MAGIC.startswith(start[: len(MAGIC)])

    def problems(self) -> Iterator[DamageError]:
        """Nothing, as opening the file has checked all of it."""
        return iter(())

    def add_to(self, bank: Bank, origin: str, only: Collection[str] | None = None) -> None:
        if keys := [key for key in self.keys if only is None or key in only]:
            partition = bank.partition(self.fingerprint)
            partition.adopt(keys, LABELS, self.chunks(), origin, self.software)
        if keys := [key for key in self.questions if only is None or key in only]:
            values = np.stack([self.questions[key] for key in keys])
            chunks, partition = [(keys, values[:, None])], bank.partition(self.text["fingerprint"])
            partition.adopt(keys, QUESTION_LABELS, chunks, origin, self.software)

    @property
    def imported_checksum(self) -> str | None:
        """The checksum of imported features, which no encoder and image determine. Else None."""
        return self.checksum if self.encoder["kind"] == "imported" else None

    @property
    def has_grid(self) -> bool:
        """Whether the patches are known to tile the image, row by row, as our encoders' do."""
        return "grid" in self.encoder

    @property
    def description(self) -> dict[str, Any]:
        """What a student trained on these features needs to know of them."""
        shape, text = [self.patches, self.width], {"text": self.text} if self.text else {}
        return {"fingerprint": self.fingerprint, "encoder": self.encoder, "shape": shape, **text}

    def positions(self, image_keys: Sequence[str]) -> list[int]:
        if absent := {key for key in image_keys if key not in self._position}:
            raise LogitbankError(
                f"{self.path} was made for other images: it lacks {len(absent)} of these. "
                "Run `logitbank cache-features` for this task."
            )
        return [self._position[key] for key in image_keys]

    def read(self, image_keys: Sequence[str]) -> Values:
        """These images' features, as images × patches × width."""
        return self._values[self.positions(image_keys)]

    def mean_patches(self, image_keys: Sequence[str]) -> Values:
        """The mean of each image's patches, as images × width."""
        lacking = [key for key in dict.fromkeys(image_keys) if key not in self._means]
        for start in range(0, len(lacking), CHUNK_IMAGES):
            keys = lacking[start : start + CHUNK_IMAGES]
            self._means.update(zip(keys, self.read(keys).mean(1), strict=True))
        return np.array([self._means[key] for key in image_keys])

    def chunks(self) -> Iterator[tuple[list[str], Values]]:
        """Image keys and their features, shaped as the bank keeps them."""
        for start in range(0, len(self.keys), CHUNK_IMAGES):
            keys = self.keys[start : start + CHUNK_IMAGES]
            yield keys, self.read(keys)[:, None]


def view_files(features: Path, views: int) -> list[Path]:
    """Where the features of its images' augmented views lie, beside a features file."""
    return [features.with_stem(f"{features.stem}-view-{n}") for n in range(1, views + 1)]


@contextmanager
def open_hdf5(path: Path) -> Iterator[Any]:
    """Open an HDF5 file without its usual lock, which some network mounts do not offer."""
    import h5py

    with path.open("rb", buffering=0) as raw, h5py.File(raw) as file:
        yield file


def write_features(
    path: Path,
    cells: Cells,
    encoder: Mapping[str, Any],
    fingerprint: str,
    questions: QuestionCells | None = None,
) -> None:
    import h5py

    Features.require_room(path)
    with publishing(path) as draft, ShieldedFile(draft) as raw:
        with h5py.File(raw, "w", userblock_size=USER_BLOCK) as file:
            file.attrs["encoder"] = json.dumps(encoder, sort_keys=True)
            file.attrs["fingerprint"] = fingerprint
            file.attrs["software"] = json.dumps(cells.software(), sort_keys=True)
            file["image"] = key_array(cells.keys)
            shape = (len(cells.keys), *cells.read(0, 1).shape[2:])
            patches = file.create_dataset("patches", shape, np.float32)
            for start in range(0, len(cells.keys), CHUNK_IMAGES):
                stop = start + CHUNK_IMAGES
                patches[start:stop] = cells.read(start, stop)[:, 0]
                raw.require_written()
            if questions:
                values = questions.cells.read()[:, 0]
                text = {"encoder": questions.encoder, "fingerprint": questions.fingerprint}
                file.attrs["text"] = json.dumps(text | {"width": values.shape[1]}, sort_keys=True)
                file["question"] = key_array(questions.cells.keys)
                file["question_features"] = values
        raw.seek(0)
        raw.write(_block_with(_content_digest(draft)))
        raw.require_written()


def _user_block(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(USER_BLOCK)


def _content_digest(path: Path) -> str:
    return file_digest(path, skip=USER_BLOCK)


def _block_with(digest: str) -> bytes:
    return (b"%s %d %s\n" % (MAGIC, FORMAT_VERSION, digest.encode())).ljust(USER_BLOCK, b"\0")


def _require_version(path: Path) -> None:
    if found := re.match(re.escape(MAGIC) + rb" (\d+) ", _user_block(path)):
        require_format(path, int(found[1]), FORMAT_VERSION)
