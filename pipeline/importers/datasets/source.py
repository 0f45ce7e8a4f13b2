"""What every reader of a published data set gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Pair:
    question: str
    answer: str
    box: Sequence[float] | None = None  # corners, from 0 to 1
    losses: Sequence[float] | None = None  # the authors' V for each of the source's labels
    # More cells of its row, by column, such as `type`.
    columns: Mapping[str, str] = field(default_factory=dict)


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
    # Where a frame's image is looked for, from its name, and below which folder.
    image_path: Callable[[str], str] = "{}.*".format
    root: Path = Path()
    # What the reader could not use: by what it is, where each stands.
    left_out: Mapping[str, Sequence[str]] = field(default_factory=dict)
