"""Refusing held-out rows that are not held out, unless a task declares that they overlap."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.problems import Problem
from logitbank.pipeline.data.rows import UNLABELLED
from logitbank.pipeline.data.splits import Overlap, overlaps
from logitbank.pipeline.data.task import OVERLAP_NOTE, Task, list_problems


@dataclass
class Leaks:
    errors: list[Problem] = field(default_factory=list)
    # Overlap that is declared, or that lies wholly within frozen steps.
    allowed: list[str] = field(default_factory=list)


def find_leaks(tasks: Sequence[Task], involving: int | None = None) -> list[Leaks]:
    """For each of a project's tasks. An error goes to a task that can still be edited.

    With `involving`, only the task at that position is compared, with itself and with the others.
    """
    found = [Leaks([Problem(None, task.obstacle)] if task.obstacle else []) for task in tasks]
    every = product(range(len(tasks)), repeat=2)
    compared = [(n, m) for n, m in every if involving in (None, n, m)]
    for n, m, overlap in overlaps([task.with_unlabelled for task in tasks], compared):
        phrase = str(overlap) if n == m else f"{overlap} of {tasks[m].folder.name}"
        liable = m if tasks[n].frozen else n
        if tasks[n].declares_overlap or tasks[liable].declares_overlap or tasks[liable].frozen:
            found[n].allowed.append(phrase)
            continue
        lead = phrase if liable == n else f"in {tasks[n].folder.name}, {phrase}"
        remedy = _remedy(overlap, tasks[liable], tasks[m if liable == n else n])
        found[liable].errors += [
            Problem(None, f"{lead}, so scores would be too high. {remedy}"),
            *_lines(overlap, from_held_out=liable == n),
        ]
    return found


def require_no_leaks(tasks: Sequence[Task], involving: int | None = None) -> None:
    found = zip(tasks, find_leaks(tasks, involving), strict=True)
    if refused := [list_problems(task, leaks.errors) for task, leaks in found if leaks.errors]:
        raise LogitbankError("\n".join(refused))


def _remedy(overlap: Overlap, task: Task, other: Task) -> str:
    """What to do about it in `task`, which can be edited."""
    shared = "image" if overlap.unit == "image" else "video or patient"
    unsplit = {one.folder.name for one in (task, other) if not (one.marks_splits or one.frozen)}
    if overlap.other_split == UNLABELLED:
        holder = overlap.pairs[0][1].folder
        # The frames may be a frozen step's, and then only the held-out rows can go.
        ending = "." if holder == task.folder else f", or those {overlap.split} rows."
        steps = [f"Remove those unlabelled frames from {holder.name}{ending}"]
    elif not unsplit:
        steps = [f"Keep each {shared} in one split, or remove its rows from the other."]
    elif task is other:
        steps = [f"Add a column `group`, or mend it, so that all the rows of a {shared} share one."]
    else:
        steps = [
            f"No split is given for {' or '.join(sorted(unsplit))}, and logitbank chooses each "
            f"task's test rows by itself. Add a column `split` that puts each {shared} in the same "
            "split in every task."
        ]
    if overlap.unit == "group":
        steps = [
            task.how_split,
            *steps,
            "If these are different videos or patients, tell them apart in a column `group`, as "
            "in `kidney 7` and `liver 7`. If a column was taken for groups by mistake, rename it, "
            "for example to `kind`.",
        ]
    declare = f"create the file {task.folder / OVERLAP_NOTE}, which may be empty"
    if overlap.unit == "look":
        steps.append(f"To keep the split as it is, {declare}: the results then state the overlap.")
    elif task.marks_splits and overlap.other_split != UNLABELLED:
        steps.append(
            f"If the split was published like this, {declare}: the results then state the overlap."
        )
    return " ".join(steps)


def _lines(overlap: Overlap, from_held_out: bool) -> Iterator[Problem]:
    for pair in overlap.pairs:
        row, other = pair if from_held_out else reversed(pair)
        what = f"group {row.group!r}" if overlap.unit == "group" else f"image {row.image}"
        task = "" if other.folder == row.folder else f" of {other.folder}"
        where = f"on {other.where}{task}" if other.line else f"among the rows{task}"
        if overlap.unit == "look":
            kind = "a held-out image that is nearly the same as one in another split"
            found = f"looks like the {other.split} image {other.image}, {where}"
        else:
            kind = f"a held-out {overlap.unit} that is in another split"
            if other.split == UNLABELLED:
                where = f"as {other.image} {where}"
            elif overlap.unit == "group" and other.group != row.group:
                where = f"as {other.group!r} {where}"
            found = f"is in {other.split} too, {where}"
        yield Problem.at(row, kind, f"the {row.split} {what} {found}")
