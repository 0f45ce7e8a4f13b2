"""Finding the files of a published layout, and refusing those that are not in its form."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.images.stills import IMAGE_SUFFIXES
from logitbank.pipeline.data.task import source_note

STEM = attrgetter("stem")
# What reading a file of another form raises.
MALFORMED = (LookupError, ValueError, TypeError, AttributeError, SyntaxError, ZeroDivisionError)


def find(root: Path, pattern: str) -> list[Path]:
    """The files that match at any depth, also in linked folders, as archives unpack anywhere.

    Hidden files and folders are passed over, and so are the tasks that logitbank wrote, whose
    images are copies.
    """
    if not root.is_dir():
        raise LogitbankError(f"{root} is not a folder. Give the folder of the unpacked data set.")
    home = root.resolve()
    found: dict[tuple[Path, str], Path] = {}
    # A file that a link leads to as well counts once, under the path without the link.
    walked = sorted(_walk(root, [home]), key=lambda f: home / f[0].relative_to(root) != f[1])
    for folder, real, names in walked:
        for name in names:
            if (folder / name).match(pattern):
                found.setdefault((real, name), folder / name)
    return sorted(found.values())


def _walk(folder: Path, trail: list[Path]) -> Iterator[tuple[Path, Path, list[str]]]:
    """Each folder, its real path and its files. `trail` has the real paths down to this one."""
    _, folders, files = next(os.walk(folder), ("", [], []))
    yield folder, trail[-1], [name for name in files if not name.startswith(".")]
    for inner in (folder / name for name in sorted(folders) if not name.startswith(".")):
        real = inner.resolve()
        if not (any(path.is_relative_to(real) for path in trail) or _is_our_task(inner)):
            yield from _walk(inner, [*trail, real])


def _is_our_task(folder: Path) -> bool:
    try:
        return "contents" in source_note(folder)
    except (LogitbankError, OSError):
        # Another program's source.json may be anything.
        return False


def find_some(root: Path, *patterns: str) -> list[Path]:
    """What the first pattern that matches anything finds."""
    for pattern in patterns:
        if found := find(root, pattern):
            return found
    raise LogitbankError(f"{root} holds nothing like {' or '.join(patterns)}. Check the format.")


def find_one(root: Path, *patterns: str) -> Path:
    """The matching file that lies least deep. Another as deep must be a copy of it."""
    first, *others = sorted(find_some(root, *patterns), key=lambda path: len(path.parts))
    for other in others:
        if len(other.parts) == len(first.parts) and other.read_bytes() != first.read_bytes():
            raise LogitbankError(f"Both {first} and {other} may be meant. Give one's folder.")
    return first


def find_images(root: Path, pattern: str = "*") -> list[Path]:
    return [path for path in find(root, pattern) if path.suffix.lower() in IMAGE_SUFFIXES]


def by_name(paths: Iterable[Path], name_of: Callable[[Path], str] = STEM) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for path in paths:
        if (other := named.setdefault(name_of(path), path)) != path:
            raise LogitbankError(f"{other} and {path} both stand for {name_of(path)}. Keep one.")
    return named


def number_in(folder: Path) -> int:
    """The number of a video, from its folder's name. The published split goes by it."""
    if len(numbers := re.findall(r"\d+", folder.name)) != 1:
        raise LogitbankError(f"{folder} must be named by its video's number, as published.")
    return int(numbers[0])


@contextmanager
def parsing(path: Path | str) -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        raise LogitbankError(f"{path} does not have the published form ({error!r}).") from None
