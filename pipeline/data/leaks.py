"""Refusing held-out rows that are not held out, unless a task declares that they overlap."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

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


def find_leaks(tasks: Sequence[Task]) -> list[Leaks]:
    """For each of a project's tasks. An error goes to a task that can still be edited."""
    found = [Leaks([Problem(None, task.obstacle)] if task.obstacle else []) for task in tasks]
    for n, m, overlap in overlaps([t.with_unlabelled for t in tasks], [t.likeness for t in tasks]):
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
    for task in tasks:
        task.likeness.save()
    return found


def require_no_leaks(tasks: Sequence[Task]) -> None:
    found = zip(tasks, find_leaks(tasks), strict=True)
    if refused := [list_problems(task, leaks.errors) for task, leaks in found if leaks.errors]:
        raise LogitbankError("\n".join(refused))


def _remedy(overlap: Overlap, task: Task, other: Task) -> str:
    if overlap.other_split == UNLABELLED:
        return _remedy_for_unlabelled(overlap, task)
    steps = [f"Keep each {overlap.unit} in one split, or remove its rows from the other."]
    unsplit = [own.folder.name for own in (task, other) if not (own.marks_splits or own.frozen)]
    if unsplit and task is not other:
        steps = [
            f"No split is given for {' or '.join(unsplit)}, and logitbank chooses each task's "
            f"test rows by itself. Add a column `split` that puts each {overlap.unit} in the same "
            "split in every task."
        ]
    if overlap.unit == "group":
        steps = [
            task.how_split,
            *steps,
            "If these are different videos or patients, tell them apart in a column `group`. If "
            "a column was taken for groups by mistake, rename it, for example to `kind`.",
        ]
    if task.marks_splits:
        steps.append(
            f"If the split was published like this, create the file {task.folder / OVERLAP_NOTE}, "
            "which may be empty: the results then state the overlap."
        )
    return " ".join(steps)


def _remedy_for_unlabelled(overlap: Overlap, task: Task) -> str:
    holder = overlap.pairs[0][1].folder
    # The frames may be a frozen step's, and then only the held-out rows can go.
    is_theirs = holder != task.folder
    remedy = f"Remove those unlabelled frames from {holder.name}"
    remedy += f", or those {overlap.split} rows." if is_theirs else "."
    if overlap.unit == "group":
        remedy += " If these are different videos or patients, tell them apart in a column `group`."
    return remedy


def _lines(overlap: Overlap, from_held_out: bool) -> Iterator[Problem]:
    for pair in overlap.pairs:
        row, other = pair if from_held_out else reversed(pair)
        what = f"group {row.group!r}" if overlap.unit == "group" else f"image {row.image}"
        task = "" if other.folder == row.folder else f" of {other.folder}"
        where = f"on {other.where}{task}" if other.line else f"among the rows{task}"
        if other.split == UNLABELLED:
            where = f"as {other.image} {where}"
        message = f"the {row.split} {what} is in {other.split} too, {where}"
        yield Problem.at(row, f"a held-out {overlap.unit} that is in another split", message)
