"""How a task was split, and what its splits share with each other and with other tasks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import permutations, product

from logitbank.pipeline.data.rows import UNLABELLED, Row
from logitbank.pipeline.data.splits.groups import group_key
from logitbank.pipeline.data.splits.likeness import Pair, repeats
from logitbank.pipeline.data.splits.videos import is_series
from logitbank.pipeline.data.text import counted

# What a held-out split may not share with another: an image's bytes, or a group's name. Validation
# rows may be a part of the training videos, as they only choose settings.
KEPT_APART = {
    ("test", "train"): ("image", "group"),
    ("val", "train"): ("image",),
    ("test", "val"): ("image",),
    ("test", UNLABELLED): ("image", "group"),
    ("val", UNLABELLED): ("image",),
}


@dataclass(frozen=True)
class SplitRecord:
    """How a task was split. It outlives `retire`, so it names no image, group, question or key."""

    how: str = "How the split was made was not recorded."
    overlap: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Overlap:
    """What two splits share. Each pair has a row of the held-out split, and one of the other."""

    unit: str  # "image", "group" or "look"
    split: str
    other_split: str
    pairs: list[Pair]

    def __str__(self) -> str:
        count = len(self.pairs)
        verb = "is" if count == 1 else "are"
        if self.unit == "look":
            images = counted(count, f"{self.split} image")
            return f"at least {images} {verb} nearly the same as images in {self.other_split}"
        return f"{counted(count, f'{self.split} {self.unit}')} {verb} also in {self.other_split}"


def overlaps(
    tasks: Sequence[Sequence[Row]], compared: Iterable[tuple[int, int]] | None = None
) -> Iterator[tuple[int, int, Overlap]]:
    """Each (n, m, overlap) where the held-out rows of task n share something with task m.

    `compared` has the (n, m) to look at. Without it, every task is compared with every task.
    """
    members = [_members(rows, task) for task, rows in enumerate(tasks)]
    for n, m in product(range(len(tasks)), repeat=2) if compared is None else compared:
        for (split, other_split), units in KEPT_APART.items():
            untold = list(members[n]["image", split].values())
            for unit in units:
                ours, theirs = members[n][unit, split], members[m][unit, other_split]
                if pairs := [(row, theirs[name]) for name, row in ours.items() if name in theirs]:
                    yield n, m, Overlap(unit, split, other_split, pairs)
                untold = [row for row in untold if name_among_tasks(row, unit, n) not in theirs]
            # A group can be renamed, so the images that no name gave away are compared by look.
            others = list(members[m]["image", other_split].values())
            if "group" in units and (pairs := repeats(untold, others)):
                yield n, m, Overlap("look", split, other_split, pairs)


def overlap_within(rows: Sequence[Row]) -> list[str]:
    return [str(overlap) for _, _, overlap in overlaps([rows])]


def overlap_across(tasks: Mapping[str, Sequence[Row]]) -> dict[str, list[str]]:
    """By task name, phrases such as "3 test images are also in train of liver"."""
    names = list(tasks)
    phrases: dict[str, list[str]] = {name: [] for name in names}
    for n, m, overlap in overlaps(list(tasks.values()), permutations(range(len(names)), 2)):
        phrases[names[n]].append(f"{overlap} of {names[m]}")
    return phrases


def _members(rows: Sequence[Row], task: int) -> dict[tuple[str, str], dict[str, Row]]:
    """The first row of each image and of each group, by unit and split, and then by name."""
    members: dict[tuple[str, str], dict[str, Row]] = defaultdict(dict)
    for row in rows:
        members["image", row.split].setdefault(row.image_key, row)
        if row.group:
            members["group", row.split].setdefault(name_among_tasks(row, "group", task), row)
    return members


def name_among_tasks(row: Row, unit: str, task: int) -> str:
    """What the row's image or group is known by among all the tasks."""
    if unit == "image":
        return row.image_key
    return f"{row.group} in task {task}" if is_series(row) else group_key(row.group)
