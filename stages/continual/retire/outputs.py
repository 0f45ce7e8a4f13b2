"""What was made from a task outside the stages and the banks, as with `--out`.

An output is removed if it is just as a command wrote it, and lies in the project or is a page of
`review`. Any other is the user's to delete: it is named, and `retire --check` fails meanwhile.
"""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from logitbank.cache.bank import MARKER, Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import MAGIC, Features
from logitbank.cache.store import ROOT, Store
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.tables.table import read_table
from logitbank.pipeline.data.task import TABLES
from logitbank.pipeline.report.review import PAGE_MARK
from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.continual.retire.traces import Trace, shards_in
from logitbank.stages.project.by_hand import content_digest
from logitbank.stages.project.layout import PROVENANCE
from logitbank.stages.project.provenance import Provenance

NOT_WALKED = {".git", ".dvc", PROVENANCE.name}
# A folder that holds one of these is a store, bank, task, project or Python environment.
NOT_ENTERED = {ROOT, MARKER, *TABLES, PROVENANCE.name, "pyvenv.cfg"}
START_BYTES = 4096
PREDICTIONS = re.compile(rb"(\xef\xbb\xbf)?(time,)?image,question,answer,prediction,probability,")
PAGE_SUFFIXES = (".html", ".htm")
PICTURE_SUFFIXES = (".png", ".pdf", ".svg")
# A picture of `ask`, or one with the height that `explain` drew before it noted its pictures.
PICTURE = re.compile(
    rb'logitbank ask|IHDR....\0\0\x02\x22.*Matplotlib|MediaBox \[ 0 0 \S+ 302\.4 |height="302\.4pt',
    re.DOTALL,
)
UNKNOWN = "may have been made from it, and nothing tells for certain"


def walk(skipped: Collection[Path] = ()) -> Iterator[Path]:
    """The files in the project's folder, and the folders that are not entered."""
    for top, folders, files in os.walk("."):
        here = Path(top)
        if here != Path() and not NOT_ENTERED.isdisjoint(map(str.lower, [*files, *folders])):
            folders.clear()
            yield here
        else:
            folders[:] = sorted(
                f for f in folders if f not in NOT_WALKED and here / f not in skipped
            )
            yield from (here / name for name in sorted(files) if here / name not in skipped)


def banks_in_project() -> Iterator[Path]:
    """The banks in the project's folder, also those that a command started in a subfolder."""
    return (path for path in walk() if b'"logitbank.bank"' in _first_bytes(path / MARKER))


def is_our_picture(path: Path) -> bool:
    """Whether `explain` or `ask` drew it, in the project of the current folder."""
    start = _first_bytes(path)
    return bool(
        PICTURE.search(start) or (start and content_digest(path) in Provenance.of(Path()).outputs)
    )


def is_review_page(path: Path) -> bool:
    return path.suffix.lower() in PAGE_SUFFIXES and PAGE_MARK in _first_bytes(path)


@dataclass
class Outputs:
    """The files that commands made from a task, and whether `retire` may remove each."""

    project: ContinualProject
    provenance: Provenance
    trace: Trace
    banks: Sequence[Bank]
    rows_left: Sequence[Sequence[Row]]  # of each task
    # The folders that the task has been in. All that lies in one is the user's own.
    places: Collection[str]
    # After a retirement, an output may be of other images that were put in the task's folder.
    is_retired: bool

    @cached_property
    def digests(self) -> list[str]:
        """The digest of each output that was ever noted as made from the task."""
        notes = self.provenance.outputs.items()
        return [key for key, note in notes if not self.trace.origins.isdisjoint(note["origins"])]

    def noted(self) -> dict[Path, str]:
        """The noted outputs' paths, with their digests, where something is still there."""
        folders = [Path(place) for place in self.places if not Path.cwd().is_relative_to(place)]
        written = ((p, key) for key in self.digests for p in self.provenance.outputs[key]["paths"])
        return {
            Path(path): key
            for path, key in written
            if Path(path).exists() and not any(map(Path(path).resolve().is_relative_to, folders))
        }

    def removable(self) -> list[Path]:
        return [path for path, key in self.noted().items() if not self._why_it_stays(path, key)]

    def removable_from_dvc(self) -> list[str]:
        """The digests of the outputs whose copies in DVC's cache go."""
        spared = self.noted().values() if self.is_retired else ()
        return [key for key in self.digests if key not in spared]

    def left_to_user(self, skipped: Collection[Path]) -> dict[Path, str]:
        """The outputs that stay, each with what it is. `skipped` are looked after elsewhere."""
        noted = self.noted()
        found = {path: self._why_it_stays(path, key) for path, key in noted.items()}
        outs = {out for stage in self.project.stages for out in stage.outs()}
        found |= {path: self._what_it_is(path) for path in walk({*skipped, *outs, *noted})}
        return {path: reason for path, reason in found.items() if reason}

    def _why_it_stays(self, path: Path, key: str) -> str:
        params = self.project.params
        lists = params.teachers_of, params.transfer_teachers_of
        teachers = [teacher for task in params.tasks for of in lists for teacher in of(task)]
        if not (path.resolve().is_relative_to(Path.cwd()) or is_review_page(path)):
            return "was made from it, and lies outside the project"
        if path.resolve() in {Path(teacher.model).expanduser().resolve() for teacher in teachers}:
            return "was made from it, and params.yaml names it as a teacher"
        if any(path.glob("*.safetensors")):
            return "is a model that was trained on it"
        if path.is_symlink() or content_digest(path) != key:
            return "was made from it, and has been changed since"
        if self.is_retired:
            return "was made from its folder, which may have held other images by then"
        return ""

    def _what_it_is(self, path: Path) -> str:
        """What a path that was never noted holds of the task, in words. It is empty if nothing."""
        start = _first_bytes(path)
        if (keys := _keys_in(path, start)) is not None:
            if not self.trace.keys.isdisjoint(keys):
                return "holds some of its scores or features"
            is_unknown = not (keys and self._keys_left.issuperset(keys))
        elif PREDICTIONS.match(start):
            is_unknown = not self._is_of_rows_left(path)
        elif path.suffix == ".json":
            return "lists some of its images or rows" if start and self.trace.is_in(path) else ""
        elif start and path.suffix.lower() in PICTURE_SUFFIXES:
            is_unknown = bool(PICTURE.search(start))
        elif is_review_page(path):
            is_unknown = True
        else:
            return ""
        if (key := content_digest(path)) in self.digests:
            return "is a copy of an output that was made from it"
        return UNKNOWN if is_unknown and key not in self.provenance.outputs else ""

    @cached_property
    def _keys_left(self) -> set[str]:
        banked = (key for bank in self.banks for shard in shards_in(bank) for key in shard.keys)
        return {key.decode() for key in banked} | self.trace.live

    def _is_of_rows_left(self, table: Path) -> bool:
        columns = ("image", "question", "answer")
        with suppress(LogitbankError):
            lines = {tuple(map(line.cells.get, columns)) for line in read_table(table, columns)}
            return any(
                lines
                <= {(r.image, r.question, a) for r in rows for a in (r.answer, *r.also_accepted)}
                for rows in self.rows_left
            )
        return False


def _first_bytes(path: Path) -> bytes:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return b""
    with path.open("rb") as file:
        return file.read(START_BYTES)


def _keys_in(path: Path, start: bytes) -> list[str] | None:
    """The keys of a store or features file: none if it is damaged, and None for other files."""
    try:
        if start.startswith(MAGIC):
            return Features(path).keys
        return Store(path).keys if (path / ROOT).is_file() and Store.is_at(path) else None
    except LogitbankError:
        return []
