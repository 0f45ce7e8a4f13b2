"""Gathering unlabelled frames from folders and videos, ready to be moved into a task."""

import io
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import KEY_LENGTH, bytes_digest
from logitbank.pipeline.data import dicom
from logitbank.pipeline.data.images import IMAGE_SUFFIXES, VIDEO_SUFFIXES, copy_of, read_image
from logitbank.pipeline.data.rows import UNLABELLED, Row, in_split, tidy
from logitbank.pipeline.data.task import Task
from logitbank.pipeline.data.text import counted
from logitbank.pipeline.data.video import sampled_frames

SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
JPEG_QUALITY = 90
# A table reads a backslash as a slash, and cannot hold the others.
UNWRITABLE = re.compile(r"[\\\x00-\x1f\ud800-\udfff]")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SourceFile:
    path: Path
    # The folder or file that the user named, or the video.
    source: Path
    # Its path from the source's name down.
    name: PurePosixPath
    group: str

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in VIDEO_SUFFIXES


def source_files(sources: Sequence[Path], group: str) -> list[SourceFile]:
    """The images and videos. A video's group is its name, unless `group` is given."""
    found = []
    for source in sources:
        for path in _files_in(source):
            if path.suffix.lower() not in VIDEO_SUFFIXES:
                below = path.relative_to(source) if source.is_dir() else Path(path.name)
                folder = (source if source.is_dir() else source.parent).resolve().name
                found.append(SourceFile(path, source, _writable(Path(folder, below)), group))
            else:
                name = _writable(Path(path.stem))
                found.append(SourceFile(path, path, name, group or tidy(name.name)))
    return found


class Gatherer:
    """Puts each new frame in `draft`, at the place that it is to have in the task's folder."""

    def __init__(self, task: Task, draft: Path, every: float) -> None:
        self._folder, self._draft, self._every = task.folder, draft, every
        self._in_task = {row.image_key for row in task.with_unlabelled}
        self._known = {row.image_key for row in [*in_split(task.rows, "train"), *task.unlabelled]}
        self.repeated = 0

    def rows(self, file: SourceFile) -> Iterator[Row]:
        for name, key, content in self._frames(file):
            if key in self._known:
                self.repeated += 1
                continue
            self._known.add(key)
            if own := self._place_in_task(file):
                yield Row(self._folder, own, key, "", "", UNLABELLED, file.group)
                continue
            image = self._free_place(UNLABELLED / name, key, content)
            (self._draft / image).parent.mkdir(parents=True, exist_ok=True)
            (self._draft / image).write_bytes(content)
            yield Row(self._draft, image, key, "", "", UNLABELLED, file.group)

    def _frames(self, file: SourceFile) -> Iterator[tuple[PurePosixPath, str, bytes]]:
        """An image keeps its bytes, by which a copy of a held-out image is recognised."""
        if not file.is_video:
            key, (content, suffix) = read_image(file.path)[1], copy_of(file.path)
            # The copy of a DICOM file is another image, which must not hide that the task has it.
            if suffix and key not in self._in_task and not self._place_in_task(file):
                key = bytes_digest(content)[:KEY_LENGTH]
            yield file.name.with_name(file.name.name + suffix), key, content
            return
        log.info("Reading %s", file.path)
        for number, image in sampled_frames(file.path, self._every):
            image.save(jpeg := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
            content = jpeg.getvalue()
            yield file.name / f"{number:06d}.jpg", bytes_digest(content)[:KEY_LENGTH], content

    def _place_in_task(self, file: SourceFile) -> str | None:
        """An image that lies in the task's folder needs no copy."""
        path = file.path.resolve()
        if file.is_video or not path.is_relative_to(self._folder):
            return None
        place = path.relative_to(self._folder).as_posix()
        return None if UNWRITABLE.search(place) or place != place.strip() else place

    def _free_place(self, place: PurePosixPath, key: str, content: bytes) -> str:
        """No other picture is written over. An interrupted run may have left this very one."""
        taken = [path for root in (self._folder, self._draft) if (path := root / place).exists()]
        if any(path.read_bytes() != content for path in taken):
            place = place.with_stem(f"{place.stem}-{key}")
        return str(place)


def _files_in(source: Path) -> list[Path]:
    if not source.exists():
        raise LogitbankError(f"{source} does not exist.")
    if not source.is_dir():
        if not _is_image_or_video(source):
            known = ", ".join(sorted(SUFFIXES))
            raise LogitbankError(f"{source} is neither an image nor a video. Give one of {known}.")
        return [source]
    files = [
        path
        for path in sorted(source.rglob("*"))
        if not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(source).parts)
    ]
    found = list(filter(_is_image_or_video, files))
    if not found:
        raise LogitbankError(f"{source} has no images and no videos.")
    if others := sorted({*files} - {*found}):
        count = counted(len(others), "file")
        log.warning("Left out %s not named as an image or a video, such as %s", count, others[0])
    return found


def _is_image_or_video(path: Path) -> bool:
    """By its suffix, or by its start, as an archive's DICOM files often have no suffix."""
    if path.suffix.lower() in SUFFIXES:
        return True
    if not path.is_file() or path.name.upper() == "DICOMDIR":
        return False
    with path.open("rb") as file:
        return dicom.is_dicom(file.read(dicom.PREAMBLE + len(dicom.MAGIC)), path.suffix)


def _writable(path: Path) -> PurePosixPath:
    return PurePosixPath(UNWRITABLE.sub("_", path.as_posix()))
