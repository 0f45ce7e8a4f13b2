"""The images and videos in a user's folder, and the frames of one video or folder in order."""

import logging
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from PIL import Image

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.images.pictures import is_drawn
from logitbank.pipeline.data.images.stills import IMAGE_SUFFIXES, VIDEO_SUFFIXES, open_image
from logitbank.pipeline.data.images.video import estimated_samples, sampled_frames
from logitbank.pipeline.data.text import counted
from logitbank.pipeline.portable import dicom

SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
# A table reads a backslash as a slash, and cannot hold the others.
UNWRITABLE = re.compile(r"[\\\x00-\x1f\ud800-\udfff]")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Frame:
    name: PurePosixPath  # an image's path in the folder, or VIDEO#NUMBER
    number: int  # in the video or the folder, from 0
    time: float | None  # in seconds, in a video
    image: Image.Image | None  # None if it cannot be read


class Footage:
    """A video's frames, `every` so many seconds, or the images below a folder in natural order."""

    def __init__(self, source: Path, every: float | None = None) -> None:
        if every is not None:
            require_interval(every)
        self._source, self._every = source, every
        files = files_in(source)
        # Those that hold its files. Any of them may be a task.
        self.folders = {
            above for folder in {f.parent for f in files} for above in _and_above(folder)
        }
        self.is_video = source.is_file() and is_video(source)
        if self.is_video:
            self.count = estimated_samples(source, every)
            return
        if every:
            raise LogitbankError(f"--every samples a video, and {source} is not one.")
        videos = list(filter(is_video, files))
        others = (file for file in files if file == source or not is_drawn(file))
        self._images = sorted((file for file in others if not is_video(file)), key=natural_order)
        if not self._images:
            such = f" Give one video at a time, such as {videos[0]}." if videos else ""
            raise LogitbankError(f"{source} has no images.{such}")
        if videos:
            log.warning("Left out %s, such as %s", counted(len(videos), "video"), videos[0])
        self.count = len(self._images)

    def __iter__(self) -> Iterator[Frame]:
        if self.is_video:
            name = writable(Path(self._source.name))
            for number, image, time in sampled_frames(self._source, self._every):
                yield Frame(PurePosixPath(f"{name}#{number}"), number, time, image)
            return
        folder = self._source if self._source.is_dir() else self._source.parent
        for number, file in enumerate(self._images):
            yield Frame(writable(file.relative_to(folder)), number, None, _readable(file))


def _and_above(folder: Path) -> list[Path]:
    return [folder.resolve(), *folder.resolve().parents]


def _readable(file: Path) -> Image.Image | None:
    """The image, or None. One that is damaged must not cost the hours of those before it."""
    try:
        return open_image(file)
    except LogitbankError as error:
        log.warning("Warning: %s, and so gets no answer", error)
        return None


def natural_order(path: Path) -> tuple[list[list[str | int]], Path]:
    """A key by which frame2 comes before frame10, and each folder's own files stay together."""

    def pieces(name: str) -> list[str | int]:
        split = re.split(r"(\d+)", name.casefold())
        return [int(piece) if n % 2 else piece for n, piece in enumerate(split)]

    return [*map(pieces, path.parent.parts), [], pieces(path.name)], path


def require_interval(every: float) -> None:
    if not 0 < every < math.inf:
        raise LogitbankError("--every must be a number of seconds above 0.")


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def files_in(source: Path) -> list[Path]:
    """The source itself, or the images and videos at any depth below it."""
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


def writable(path: Path) -> PurePosixPath:
    return PurePosixPath(UNWRITABLE.sub("_", path.as_posix()))
