"""Finding the files of a published layout, and refusing those that are not in its form."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.images import IMAGE_SUFFIXES

STEM = attrgetter("stem")
# What reading a file of another form raises.
MALFORMED = (LookupError, ValueError, TypeError, AttributeError, SyntaxError, ZeroDivisionError)


def find(root: Path, pattern: str) -> list[Path]:
    """At any depth, as archives unpack into folders of their own, less macOS's `._` twins."""
    if not root.is_dir():
        raise LogitbankError(f"{root} is not a folder. Give the folder of the unpacked data set.")
    return sorted(path for path in root.rglob(pattern) if not path.name.startswith("."))


def find_some(root: Path, *patterns: str) -> list[Path]:
    """What the first pattern that matches anything finds."""
    for pattern in patterns:
        if found := find(root, pattern):
            return found
    raise LogitbankError(f"{root} holds nothing like {' or '.join(patterns)}. Check the format.")


def find_one(root: Path, *patterns: str) -> Path:
    """The one that lies least deep. Another as deep must be a copy of it."""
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


@contextmanager
def parsing(path: Path | str) -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        raise LogitbankError(f"{path} does not have the published form ({error!r}).") from None
