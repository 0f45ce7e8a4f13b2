"""What every reader gives, and the pieces that several of them use."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.images import IMAGE_SUFFIXES
from logitbank.pipeline.data.rows import grouped
from logitbank.pipeline.data.text import read_lines


@dataclass(frozen=True)
class Pair:
    question: str
    answer: str
    box: Sequence[float] | None = None  # corners, from 0 to 1
    losses: Sequence[float] | None = None  # the authors' V for each of the source's labels


@dataclass(frozen=True)
class Frame:
    name: str  # unique in its source; a relative path without a suffix
    pairs: Sequence[Pair]
    split: str
    group: str = ""
    image: Path | None = None
    features: Path | None = None


@dataclass(frozen=True)
class Source:
    frames: Sequence[Frame]
    images: Sequence[Path]  # all that were found, annotated or not
    notes: list[str] = field(default_factory=list)
    labels: Sequence[str] = ()
    size: tuple[int, int] = (1, 1)  # that boxes refer to, where there are no images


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


def find_images(root: Path, pattern: str = "*") -> list[Path]:
    return [path for path in find(root, pattern) if path.suffix.lower() in IMAGE_SUFFIXES]


def by_name(paths: Iterable[Path], name_of: Callable[[Path], str]) -> dict[str, Path]:
    named: dict[str, Path] = {}
    for path in paths:
        if (other := named.setdefault(name_of(path), path)) != path:
            raise LogitbankError(f"{other} and {path} both stand for {name_of(path)}. Keep one.")
    return named


def fields(path: Path, *counts: int) -> Iterator[list[str]]:
    """The parts of each line, between `|`."""
    for number, line in read_lines(path):
        parts = [part.strip() for part in line.split("|")]
        if len(parts) not in counts or not all(parts):
            raise LogitbankError(f"{path}, line {number}, needs {counts[0]} parts between '|'.")
        yield parts


@contextmanager
def parsing(path: Path | str) -> Iterator[None]:
    try:
        yield
    except (
        LookupError,
        ValueError,
        TypeError,
        AttributeError,
        SyntaxError,
        ZeroDivisionError,
    ) as error:
        raise LogitbankError(f"{path} does not have the published form ({error!r}).") from None


def quadrant(box: Sequence[float]) -> str:
    x, y = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
    return f"{'left' if x < 0.5 else 'right'}-{'top' if y < 0.5 else 'bottom'}"


def split_by_video(frames: Sequence[Frame], test_video: str) -> list[Frame]:
    """One whole video tests, and the last eighth of each other one validates."""
    split = []
    for video, own in sorted(grouped(frames, lambda frame: frame.group).items()):
        for n, frame in enumerate(own):
            name = "train" if n < len(own) * 7 // 8 else "val"
            split.append(replace(frame, split="test" if video == test_video else name))
    return split
