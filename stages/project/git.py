"""Keeping patients' data out of a project's Git repository, and finding it there."""

import os
import re
import subprocess
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.images import IMAGE_SUFFIXES
from logitbank.pipeline.data.table import read_table
from logitbank.pipeline.data.task import LEFT_OUT_TABLE, SOURCE_NOTE, TABLES, UNLABELLED_TABLE
from logitbank.stages.project.layout import DEMO, GRAPH, PARAMS

PRIVATE_SUFFIXES = sorted(
    IMAGE_SUFFIXES
    | {".avif", ".heic", ".jfif", ".jp2", ".pgm", ".ppm"}
    | {".avi", ".mkv", ".mov", ".mp4", ".mpg", ".srt", ".vtt", ".webm"}
    | {".h5", ".zarr"}
)
EVERY_TABLE = (*TABLES, UNLABELLED_TABLE)
# What else `import` and `generate-qa` write into a task.
BESIDE_TABLE = (SOURCE_NOTE, LEFT_OUT_TABLE, "rejected.jsonl")


def keep_out_of_git(root: Path, tasks: Sequence[str], others: Iterable[str | None] = ()) -> None:
    """`tasks` and `others` are paths as params.yaml gives them, and `others` may be hub names.

    Images and tables are ignored wherever they lie, as a task may be copied in at any time.
    """
    root = root.resolve()
    patterns = [_in_any_case(name) for name in (*EVERY_TABLE, *(f"*{s}" for s in PRIVATE_SUFFIXES))]
    real = [root / Path(task).expanduser() for task in tasks if not Path(task).is_relative_to(DEMO)]
    for path in [*real, *(root / Path(name).expanduser() for name in filter(None, others))]:
        if path.resolve() == root:
            patterns += [f"/{name}" for name in BESIDE_TABLE]
        elif path.exists():
            ending = "/" if path.is_dir() else ""
            patterns += [_literal(place) + ending for place in _inside(root, path)]
    for image in (image for folder in real for image in _unusual_images(folder)):
        for place in _inside(root, image):
            if place.suffix:
                patterns.append(f"*{_literal(Path(place.suffix))[1:]}")
            else:
                patterns.append(
                    f"{_literal(place.parent)}/" if place.parent.name else _literal(place)
                )
    ignore(root, patterns)


def keep_table_out_of_git(file: Path) -> None:
    """A table of a task's rows, if it lies in a project. Its name does not give it away."""
    file = file.parent.resolve() / file.name
    for root in file.parents:
        if (root / PARAMS).is_file() and (root / GRAPH).is_file():
            with suppress(PermissionError):
                ignore(root, [_literal(file.relative_to(root))])


def ignore(root: Path, patterns: Iterable[str]) -> None:
    file = root / ".gitignore"
    present = file.read_text("utf-8", "replace").splitlines() if file.exists() else []
    if new := [pattern for pattern in dict.fromkeys(patterns) if pattern not in present]:
        with file.open("a", encoding="utf-8") as opened:
            opened.write("\n".join(["", *new, ""] if present else [*new, ""]))


def files_of_task(
    homes: Iterable[str], folders: Collection[str], images: Iterable[str]
) -> set[str]:
    """The paths that a task's files have had in Git, wherever it and the project have been."""
    files = [Path(folder, name) for name in (*images, *EVERY_TABLE) for folder in folders]
    return {place.as_posix() for home in homes for f in files for place in _inside(Path(home), f)}


def paths_ever_added() -> set[str]:
    """In the index, or in any commit that Git still has a way to."""
    commands = [
        ["ls-files", "-z"],
        ["log", "--all", "--reflog", "--name-only", "--no-renames", "--format=", "-m", "-z"],
    ]
    outputs = (subprocess.run(["git", *words], capture_output=True).stdout for words in commands)
    return {os.fsdecode(path) for output in outputs for path in output.split(b"\0")}


def _unusual_images(folder: Path) -> Iterator[Path]:
    """Those that a task's table names, and that no usual suffix gives away."""
    names: set[str] = set()
    for table in (path for path in folder.glob("*.*") if path.name.lower() in EVERY_TABLE):
        # The survey says what is wrong with a table.
        with suppress(LogitbankError):
            names.update(record.cells["image"] for record in read_table(table, ["image"]))
    for name in sorted(names):
        image = folder / name.replace("\\", "/")
        if image.suffix.lower() not in PRIVATE_SUFFIXES and os.path.isfile(image):  # noqa: PTH113
            yield image


def _inside(root: Path, path: Path) -> list[Path]:
    """Its place in the repository, and that of what it links to."""
    places = dict.fromkeys([Path(os.path.normpath(path)), path.resolve()])
    return [place.relative_to(root) for place in places if place.is_relative_to(root)]


def _literal(place: Path) -> str:
    return "/" + re.sub(r"([\\*?\[]| $)", r"\\\1", place.as_posix()).replace("\n", "?")


def _in_any_case(pattern: str) -> str:
    return re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", pattern)
