"""How a task was split, and what its splits share with each other and with other tasks."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from logitbank.pipeline.data.likeness import Likeness
from logitbank.pipeline.data.rows import UNLABELLED, Row, in_split

# What a held-out split may not share with another split. Validation rows may be a part of the
# training videos: they only choose settings.
KEPT_APART = (
    ("image", "test", "train"),
    ("image", "val", "train"),
    ("image", "test", "val"),
    ("group", "test", "train"),
    ("image", "test", UNLABELLED),
    ("image", "val", UNLABELLED),
    ("group", "test", UNLABELLED),
)
# Longer numbers are those of hospital records, which do not coincide by chance.
SERIAL_NUMBER = re.compile(r"0*\d{1,5}")


@dataclass(frozen=True)
class SplitRecord:
    """It outlives `retire`, so it names no image, group, question or key."""

    how: str = "How the split was made was not recorded."
    overlap: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Overlap:
    """The images or groups that two splits share, each as its first row on either side."""

    unit: str
    split: str
    other_split: str
    pairs: list[tuple[Row, Row]]

    def __str__(self) -> str:
        count = len(self.pairs)
        what = f"{self.unit} is" if count == 1 else f"{self.unit}s are"
        return f"{count:,} {self.split} {what} also in {self.other_split}"


def overlaps(
    tasks: Sequence[Sequence[Row]], likenesses: Sequence[Likeness] = ()
) -> Iterator[tuple[int, int, Overlap]]:
    """What the held-out rows of each task share with a task, the same or another, by position.

    Each task's likeness remembers the comparisons of its held-out images.
    """
    members = [_members(rows) for rows in tasks]
    for n, m in product(range(len(tasks)), repeat=2):
        for unit, split, other_split in KEPT_APART:
            ours, theirs = members[n][unit, split], members[m][unit, other_split]
            pairs = [(row, theirs[name]) for name, row in ours.items() if name in theirs]
            if unit == "group" and n != m:
                likeness = likenesses[n] if likenesses else Likeness()
                pairs = _confirmed(pairs, tasks[n], in_split(tasks[m], other_split), likeness)
            if pairs:
                yield n, m, Overlap(unit, split, other_split, pairs)


def overlap_within(rows: Sequence[Row]) -> list[str]:
    return [str(overlap) for _, _, overlap in overlaps([rows])]


def overlap_across(tasks: Mapping[str, Sequence[Row]]) -> dict[str, list[str]]:
    """By task name, phrases such as "3 test images are also in train of liver"."""
    names = list(tasks)
    phrases: dict[str, list[str]] = {name: [] for name in names}
    for n, m, overlap in overlaps(list(tasks.values())):
        if n != m:
            phrases[names[n]].append(f"{overlap} of {names[m]}")
    return phrases


def _confirmed(
    pairs: list[tuple[Row, Row]], ours: Sequence[Row], theirs: Sequence[Row], likeness: Likeness
) -> list[tuple[Row, Row]]:
    """Many data sets have a video01/ or a patient 1, so such groups must also look the same."""
    doubtful = {
        one.group
        for one, other in pairs
        if one.group_inferred or other.group_inferred or SERIAL_NUMBER.fullmatch(one.group)
    }
    compared = [*in_split(ours, "test"), *(replace(row, split="train") for row in theirs)]
    if likeness.repeats([row for row in compared if row.group in doubtful]):
        return pairs
    return [pair for pair in pairs if pair[0].group not in doubtful]


def _members(rows: Sequence[Row]) -> dict[tuple[str, str], dict[str, Row]]:
    """The first row of each image and of each group, in each split."""
    members: dict[tuple[str, str], dict[str, Row]] = defaultdict(dict)
    for row in rows:
        members["image", row.split].setdefault(row.image_key, row)
        if row.group:
            members["group", row.split].setdefault(row.group, row)
    return members
