"""How a task was split, and what its splits share with each other and with other tasks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from logitbank.pipeline.data.rows import Row

# What a held-out split may not share with another split. Validation rows may be a part of the
# training videos: they only choose settings.
KEPT_APART = (
    ("image", "test", "train"),
    ("image", "val", "train"),
    ("image", "test", "val"),
    ("group", "test", "train"),
)


@dataclass(frozen=True)
class SplitRecord:
    """It outlives `retire`, so it names no image, group, question or key."""

    how: str = "How the split was made was not recorded."
    overlap: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Overlap:
    """The images or groups of one split that another has too: the first row of each on each side."""

    unit: str
    split: str
    other_split: str
    pairs: list[tuple[Row, Row]]

    def __str__(self) -> str:
        count = len(self.pairs)
        what = f"{self.unit} is" if count == 1 else f"{self.unit}s are"
        return f"{count:,} {self.split} {what} also in {self.other_split}"


def overlaps(rows: Sequence[Row], others: Sequence[Row]) -> Iterator[Overlap]:
    """What the held-out rows among `rows` share with `others`, which may be the same rows."""
    for unit, split, other_split in KEPT_APART:
        ours, theirs = _first_rows(rows, unit, split), _first_rows(others, unit, other_split)
        if pairs := [(row, theirs[name]) for name, row in ours.items() if name in theirs]:
            yield Overlap(unit, split, other_split, pairs)


def overlap_within(rows: Sequence[Row]) -> list[str]:
    return [str(overlap) for overlap in overlaps(rows, rows)]


def overlap_across(tasks: Mapping[str, Sequence[Row]]) -> dict[str, list[str]]:
    """By task name, phrases such as "3 test images are also in train of liver"."""
    return {
        name: [
            f"{overlap} of {other}"
            for other, others in tasks.items()
            if other != name
            for overlap in overlaps(rows, others)
        ]
        for name, rows in tasks.items()
    }


def _first_rows(rows: Sequence[Row], unit: str, split: str) -> dict[str, Row]:
    first: dict[str, Row] = {}
    for row in rows:
        if row.split == split and (name := row.group if unit == "group" else row.image_key):
            first.setdefault(name, row)
    return first
