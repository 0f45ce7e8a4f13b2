"""Commands that are given a task by hand. Any project nearby notes what they make, for `retire`."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from logitbank.cache.bank import Bank, default_bank, is_bank, project_home
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import checksums
from logitbank.cache.keys import digest, file_md5
from logitbank.pipeline.data.rows import Row, grouped
from logitbank.pipeline.data.task import TABLES, origin, scan_task
from logitbank.stages.project.layout import GRAPH
from logitbank.stages.project.provenance import Provenance, noted_path


@contextmanager
def watching(arguments: Mapping[str, Any]) -> Iterator[None]:
    """Refuse a retired task, and note the bank and the `--out` of the command in the block."""
    task, split = arguments["task"].expanduser().resolve(), arguments.get("split", "all")
    bank = Path(arguments.get("bank") or default_bank()).expanduser().resolve()
    paths = [value for value in arguments.values() if isinstance(value, Path)]
    homes = projects_near([*paths, bank])
    holds_retired = require_unretired(task, split, homes)
    out = arguments.get("out")
    earlier = _files_at(out) if out else set()
    try:
        yield
    finally:
        for home in homes if "bank" in arguments and is_bank(bank) else ():
            with Provenance.editing(home) as provenance:
                provenance.add_bank_by_hand(noted_path(home, bank), task)
        if holds_retired and os.access(bank, os.W_OK):
            # Held-out rows may be used, but reading the task has noted a digest of every image.
            Bank(bank, read_only=True).memo(task).unlink(missing_ok=True)
    # A task that a command writes is the user's own, and so may be a file that it found there.
    if (
        out
        and (written := _files_at(out))
        and earlier.isdisjoint(written)
        and not _holds_tasks(out)
    ):
        note_output(out, [origin(task, split)], paths)


def require_unretired(task: Path, split: str, homes: Iterable[Path]) -> bool:
    """Refuse a split that one of these projects has retired. Returns whether another is."""
    retired = [(home, *found) for home in homes for found in _retired_in(task, home)]
    for home, name, splits in retired:
        if splits and split in (*splits, "all"):
            raise LogitbankError(
                f"{task} still holds the task {name}, which the project {home} has retired, and "
                "this would make its data again. If you may still use those images, move them "
                "to another folder first."
            )
    return bool(retired)


def note_output(out: Path, origins: Sequence[str], near: Iterable[Path] = ()) -> None:
    """Tell the projects near these paths that `out` was made from the rows of these origins."""
    out = out.parent.resolve() / out.name
    if homes := projects_near([out, *near]):
        content = content_digest(out)
        for home in homes:
            with Provenance.editing(home) as provenance:
                provenance.add_output(noted_path(home, out), content, origins)


def projects_near(paths: Iterable[Path]) -> set[Path]:
    """The writable projects that hold the current folder, or one of these paths."""
    places = [path.expanduser().resolve() for path in (project_home(), *paths)]
    return {
        folder
        for folder in {folder for place in places for folder in (place, *place.parents)}
        if os.access(folder, os.W_OK)
        and os.path.isfile(folder / GRAPH)  # noqa: PTH113 - for overlong names
        and b"logitbank survey" in (folder / GRAPH).read_bytes()
    }


def content_digest(path: Path) -> str:
    """A digest of a folder or a file. A file's is its MD5, which names it in DVC's cache."""
    return digest(checksums(path)) if path.is_dir() else file_md5(path)


def image_sets(rows: Iterable[Row]) -> set[str]:
    """One digest for each split's images, which identifies the task but no single image."""
    by_split = grouped(rows, lambda row: row.split).values()
    return {digest(sorted({row.image_key for row in split})) for split in by_split}


def _retired_in(task: Path, home: Path) -> Iterator[tuple[str, set[str]]]:
    """The retired tasks that a folder still holds, each with the retired splits that it has.

    The folder may have been given other images since, and is then free to use.
    """
    provenance = Provenance.of(home)
    for name, extent in provenance.retired.items():
        if str(task) in provenance.folders.get(name, ()):
            rows = scan_task(task, needs_answers=False).rows
            if not image_sets(rows).isdisjoint(provenance.image_sets.get(name, ())):
                yield name, {row.split for row in rows if extent == "all" or row.split == "train"}


def _files_at(path: Path) -> set[tuple[int, int]]:
    """The inode and the date of each file at or below a path. Writing a file changes them."""
    stats = (file.stat() for file in (path, *path.rglob("*")) if file.is_file())
    return {(stat.st_ino, stat.st_mtime_ns) for stat in stats}


def _holds_tasks(folder: Path) -> bool:
    return any(path.name in TABLES for path in (*folder.glob("*"), *folder.glob("*/*")))
