"""`add-unlabelled`: adding frames to a task, or starting one with them, unless they would leak."""

import csv
import io
import logging
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from PIL import Image

from logitbank.cache.digests import FileDigests
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import publishing, room_for, scratch_in, write_bytes
from logitbank.cache.keys import KEY_LENGTH, bytes_digest
from logitbank.pipeline.data.images.footage import (
    UNWRITABLE,
    files_in,
    is_video,
    require_interval,
    writable,
)
from logitbank.pipeline.data.images.stills import (
    copy_of,
    read_image,
)
from logitbank.pipeline.data.images.video import sampled_frames
from logitbank.pipeline.data.rows import UNLABELLED, Row, grouped, in_split, tidy
from logitbank.pipeline.data.splits.draw import only_validated_on
from logitbank.pipeline.data.splits.groups import group_key
from logitbank.pipeline.data.splits.likeness import repeats, signature_of
from logitbank.pipeline.data.tables.cells import NO_GROUP
from logitbank.pipeline.data.tables.formats import DELIMITERS, guarded
from logitbank.pipeline.data.task import (
    OVERLAP_NOTE,
    TABLES,
    UNLABELLED_TABLE,
    ImageKeys,
    Task,
    list_problems,
    require_images,
    scan_task,
    table_in,
    tables_in,
)
from logitbank.pipeline.data.text import counted

JPEG_QUALITY = 90
HEADER = b"image,group\n"
# The table of a task that is started here, for the user to fill in.
BLANK_TABLE = b"image,question,answer,group\n"
NOTHING_ADDED = "Nothing was added."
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
        return is_video(self.path)


def source_files(sources: Sequence[Path], group: str) -> list[SourceFile]:
    """The images and videos. A video's group is its name, unless `group` is given."""
    found = []
    for source in sources:
        for path in files_in(source):
            if not is_video(path):
                below = path.relative_to(source) if source.is_dir() else Path(path.name)
                folder = (source if source.is_dir() else source.parent).resolve().name
                found.append(SourceFile(path, source, writable(Path(folder, below)), group))
            else:
                name = writable(Path(path.stem))
                found.append(SourceFile(path, path, name, group or tidy(name.name)))
    return found


class Gatherer:
    """Puts each new frame in `draft`, at the place that it is to have in the task's folder."""

    def __init__(self, task: Task, draft: Path, every: float) -> None:
        self._folder, self._draft, self._every = task.folder, draft, every
        self._in_task = {row.image_key for row in task.with_unlabelled}
        self._known = {row.image_key for row in [*in_split(task.rows, "train"), *task.unlabelled]}
        self.repeated = 0
        self.times: dict[str, float] = {}  # the second of each frame of a video, by its key

    def rows(self, file: SourceFile) -> Iterator[Row]:
        """A row for each of the file's frames that the task does not train on already."""
        for name, key, content, image in self._frames(file):
            if key in self._known:
                self.repeated += 1
                continue
            self._known.add(key)
            folder, place = self._folder, self._place_in_task(file)
            if not place:
                folder, place = self._draft, self._free_place(UNLABELLED / name, key, content)
                (folder / place).parent.mkdir(parents=True, exist_ok=True)
                (folder / place).write_bytes(content)
            yield Row(
                folder, place, key, "", "", UNLABELLED, file.group, signature=signature_of(image)
            )

    def _frames(self, file: SourceFile) -> Iterator[tuple[PurePosixPath, str, bytes, Image.Image]]:
        """The file's frames, each with its name, key, bytes and picture.

        An image keeps its bytes, by which a copy of a held-out image is recognised.
        """
        if not file.is_video:
            image, key = read_image(file.path)
            content, suffix = copy_of(file.path, image)
            # The copy of a DICOM file is another image, which must not hide that the task has it.
            if suffix and key not in self._in_task and not self._place_in_task(file):
                key = bytes_digest(content)[:KEY_LENGTH]
            yield file.name.with_name(file.name.name + suffix), key, content, image
            return
        log.info("Reading %s", file.path)
        for number, image, time in sampled_frames(file.path, self._every):
            image.save(jpeg := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
            content = jpeg.getvalue()
            key = bytes_digest(content)[:KEY_LENGTH]
            self.times.setdefault(key, time)
            yield file.name / f"{number:06d}.jpg", key, content, Image.open(jpeg)

    def _place_in_task(self, file: SourceFile) -> str | None:
        """The image's path in the task's folder, if it lies there and so needs no copy."""
        path = file.path.resolve()
        if file.is_video or not path.is_relative_to(self._folder):
            return None
        place = path.relative_to(self._folder).as_posix()
        return None if UNWRITABLE.search(place) or place != place.strip() else place

    def _free_place(self, place: PurePosixPath, key: str, content: bytes) -> str:
        """The place, or another if a different picture has it. A rerun may find the same one."""
        taken = [path for root in (self._folder, self._draft) if (path := root / place).exists()]
        if any(path.read_bytes() != content for path in taken):
            place = place.with_stem(f"{place.stem}-{key}")
        return str(place)


def add_frames(
    folder: Path,
    sources: Sequence[Path],
    group: str | None = None,
    every: float = 1.0,
    compare: bool = True,
    others: Sequence[Task] = (),
) -> str:
    """Add the frames to the task, or start one, and return what there is to tell the user.

    `others` are the other tasks of its project. With `compare`, frames that look like held-out
    images are refused whatever their group.
    """
    require_interval(every)
    if group is not None and tidy(group).lower() in NO_GROUP:
        raise LogitbankError(f"A table reads {group!r} as no group. Choose another --group.")
    files = source_files(sources, tidy(group or ""))
    with _started(folder) as is_new:
        told = _add(folder, files, every, compare, others)
    if is_new:
        told += f" To label a frame, give it a row in the new {folder / TABLES[0]}."
    return told


@contextmanager
def _started(folder: Path) -> Iterator[bool]:
    """Make the folder a task without rows if it is none, and undo that if the block fails."""
    if folder.is_file():
        raise LogitbankError(f"{folder} is a file. Give the task's folder first, then the sources.")
    with ExitStack() as undo:
        if is_new := not tables_in(folder):
            _make_parents(folder / TABLES[0], undo)
            undo.callback((folder / TABLES[0]).unlink, missing_ok=True)
            write_bytes(folder / TABLES[0], BLANK_TABLE)
        yield is_new
        undo.pop_all()


def _scanned(folder: Path, images: ImageKeys, more: Sequence[Row] = ()) -> Task:
    """The task with `more` frames. It need not have a labelled row yet, nor any frame."""
    task = scan_task(folder, more_unlabelled=more, images=images)
    if task.listed_rows:
        return task
    if more or (folder / UNLABELLED_TABLE).exists() or table_in(folder).read_bytes() != BLANK_TABLE:
        return scan_task(folder, needs_answers=False, more_unlabelled=more, images=images)
    return Task(task.folder)


def _add(
    folder: Path, files: Sequence[SourceFile], every: float, compare: bool, others: Sequence[Task]
) -> str:
    images = ImageKeys(folder, FileDigests(None))
    if (task := _scanned(folder, images)).problems:
        raise LogitbankError(list_problems(task))
    require_images(task.folder, "Unlabelled frames cannot be compared with its rows.")
    table = _Table(task.folder / UNLABELLED_TABLE)
    held_out = [only_validated_on(task.rows), *(in_split(t.rows, "test") for t in (task, *others))]
    # Before any video is decoded, which can take minutes.
    _require_groups_not_held_out({file.group for file in files}, held_out)
    with room_for(task.folder), scratch_in(task.folder, UNLABELLED) as scratch:
        gatherer = Gatherer(task, scratch, every)
        by_source = {
            source: [row for file in listed for row in gatherer.rows(file)]
            for source, listed in grouped(files, lambda file: str(file.source)).items()
        }
        rows = [row for frames in by_source.values() for row in frames]
        if rows:
            placed = _placed(rows, _scanned(folder, images, rows))
            _require_images_not_held_out(rows, [task, *others])
            _require_groups_not_held_out({frame.group for frame in placed}, held_out)
        likeness = _likeness_to_held_out(by_source, held_out)
        if likeness and compare:
            raise LogitbankError(
                f"{likeness} {NOTHING_ADDED} Leave it out, or if it is surely another video or "
                "patient, add --no-compare."
            )
        if rows:
            _move_in(rows, gatherer.times, task.folder, table)
    total = len({row.image_key for row in [*task.unlabelled, *rows]})
    skipped = f" Skipped {gatherer.repeated:,} that it has already." if gatherer.repeated else ""
    told = f"Added {counted(len(rows), 'frame')}.{skipped} The task has {total:,} unlabelled."
    if likeness:
        told += f" {likeness} If `check` finds this too, declare it in {OVERLAP_NOTE}."
    return told


def _require_groups_not_held_out(groups: Iterable[str], held_out: Sequence[Sequence[Row]]) -> None:
    by_group = {group_key(row.group): row for rows in held_out for row in rows if row.group}
    for group in sorted(filter(None, groups)):
        if row := by_group.get(group_key(group)):
            raise LogitbankError(
                f"The group {group!r} has {row.split} rows in {row.folder.name}, as "
                f"{row.group!r}, so training on its frames would make scores too high. "
                f"{NOTHING_ADDED} Leave it out, or if this is another video or patient, give it "
                "another name with --group."
            )


def _require_images_not_held_out(frames: Sequence[Row], tasks: Sequence[Task]) -> None:
    """Refuse a frame that is a held-out image, even where its task declares an overlap."""
    held_out = {row.image_key: row for task in tasks for row in task.rows if row.split != "train"}
    if copies := [frame for frame in frames if frame.image_key in held_out]:
        row = held_out[copies[0].image_key]
        raise LogitbankError(
            f"{_given_name(copies[0])} is of the {row.split} image {row.image} of "
            f"{row.folder.name}, so training on it would make scores too high. "
            f"{NOTHING_ADDED} Leave out such frames ({len(copies):,} found)."
        )


def _placed(added: Sequence[Row], task: Task) -> list[Row]:
    """The added frames as `task` has them, in their groups. It must be able to use them all."""
    if task.problems:
        raise LogitbankError(f"{NOTHING_ADDED} With these frames: {task.problems[0]}")
    keys = {row.image_key for row in added}
    if left_out := [row for row in task.left_out if row.image_key in keys]:
        raise LogitbankError(
            f"The drawn split holds out the video or image of {_given_name(left_out[0])}, so "
            f"training on it would make scores too high. {NOTHING_ADDED} Leave out such frames."
        )
    return [row for row in task.unlabelled if row.image_key in keys]


def _given_name(frame: Row) -> str:
    """The frame's name as the user knows it, without the folder that it would be copied to."""
    return frame.image.removeprefix(f"{UNLABELLED}/")


def _likeness_to_held_out(
    by_source: dict[str, list[Row]], held_out: Sequence[Sequence[Row]]
) -> str:
    """A sentence about the first source whose frames repeat held-out images, if there is one."""
    for source, frames in by_source.items():
        for rows in held_out:
            if repeats(rows, frames):
                return (
                    f"Many frames of {source} are nearly the same as held-out images of "
                    f"{rows[0].folder.name}, as if they were from the same video."
                )
    return ""


class _Table:
    """unlabelled.csv, which the user may have edited. What it holds stays, byte for byte.

    Its first line gains the column `time` with the first frames of a video.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._content = self._read()
        self._appended: bytes | None = None
        first = self._content.decode("utf-8-sig").splitlines()[0]
        for delimiter in DELIMITERS:
            names = next(csv.reader([first], delimiter=delimiter, skipinitialspace=True), [])
            self._delimiter, self._columns = delimiter, [tidy(name).lower() for name in names]
            if {"image", "group"} <= set(self._columns):
                return
        raise LogitbankError(
            f"To be added to, {path} must name the columns `image` and `group` in its first line."
        )

    def append(self, rows: Sequence[Row], times: Mapping[str, float]) -> None:
        if self._read() != self._content:
            raise LogitbankError(f"{self._path} was changed meanwhile. {NOTHING_ADDED} Run again.")
        ending = "\r\n" if b"\r\n" in self._content else "\n"
        text, content, columns = io.StringIO(), self._content, self._columns
        if "time" not in columns and any(row.image_key in times for row in rows):
            first = content.splitlines()[0]
            content = first + f"{self._delimiter}time".encode() + content[len(first) :]
            columns = [*columns, "time"]
        if not content.endswith(b"\n"):
            text.write(ending)
        writer = csv.writer(text, delimiter=self._delimiter, lineterminator=ending)
        for row in rows:
            cells = {"image": row.image, "group": row.group}
            if row.image_key in times:
                cells["time"] = f"{times[row.image_key]:z.3f}"
            writer.writerow([guarded(cells.get(column, "")) for column in columns])
        self._appended = content + text.getvalue().encode()
        with publishing(self._path) as draft:
            draft.write_bytes(self._appended)
            if self._path.exists():
                shutil.copymode(self._path, draft)

    def is_appended(self) -> bool:
        return self._read() == self._appended

    def _read(self) -> bytes:
        return self._path.read_bytes() if self._path.exists() else HEADER


def _move_in(rows: Sequence[Row], times: Mapping[str, float], folder: Path, table: _Table) -> None:
    """Move the frames into the task, and then write the table, which so names no missing image."""
    with ExitStack() as undo:
        for row in rows:
            if (target := folder / row.image).exists():
                continue
            _make_parents(target, undo)
            shutil.move(row.path, target)
            undo.callback(target.unlink)
        try:
            table.append(rows, times)
        finally:
            # An interruption may come just after the table was replaced.
            if table.is_appended():
                undo.pop_all()


def _make_parents(file: Path, undo: ExitStack) -> None:
    for parent in reversed(file.parents):
        if not parent.exists():
            parent.mkdir()
            undo.callback(parent.rmdir)
