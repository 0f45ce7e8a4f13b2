"""Refusing held-out rows that are not held out, unless a task declares that they overlap."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.splits import Overlap, overlaps
from logitbank.pipeline.data.task import OVERLAP_NOTE, Problem, Task, list_problems


@dataclass
class Leaks:
    errors: list[Problem] = field(default_factory=list)
    # Overlap that is declared, or that lies wholly within frozen steps.
    allowed: list[str] = field(default_factory=list)


def find_leaks(tasks: Sequence[Task]) -> list[Leaks]:
    """For each of a project's tasks. An error goes to a task that can still be edited."""
    found = [Leaks([Problem(None, task.obstacle)] if task.obstacle else []) for task in tasks]
    for n, m, overlap in overlaps([task.rows for task in tasks]):
        phrase = str(overlap) if n == m else f"{overlap} of {tasks[m].folder.name}"
        liable = m if tasks[n].frozen else n
        if tasks[n].declares_overlap or tasks[liable].declares_overlap or tasks[liable].frozen:
            found[n].allowed.append(phrase)
            continue
        lead = phrase if liable == n else f"in {tasks[n].folder.name}, {phrase}"
        found[liable].errors += [
            Problem(
                None, f"{lead}, so scores would be too high. {_remedy(overlap, tasks[liable])}"
            ),
            *_lines(overlap, from_held_out=liable == n),
        ]
    return found


def require_no_leaks(tasks: Sequence[Task]) -> None:
    found = zip(tasks, find_leaks(tasks), strict=True)
    if refused := [list_problems(task, leaks.errors) for task, leaks in found if leaks.errors]:
        raise LogitbankError("\n".join(refused))


def _remedy(overlap: Overlap, task: Task) -> str:
    mend = f"Keep each {overlap.unit} in one split, or remove its rows from the other."
    if overlap.unit == "group":
        rename = "If these are different videos or patients, tell them apart in a column `group`."
        mend = f"{task.how_split} {mend} {rename}"
    return (
        f"{mend} If the split was published like this, create the file "
        f"{task.folder / OVERLAP_NOTE}, which may be empty: the results then state the overlap."
    )


def _lines(overlap: Overlap, from_held_out: bool) -> Iterator[Problem]:
    for pair in overlap.pairs:
        row, other = pair if from_held_out else reversed(pair)
        what = f"group {row.group!r}" if overlap.unit == "group" else f"image {row.image}"
        task = "" if other.folder == row.folder else f" of {other.folder}"
        where = f"on line {other.line}{task}" if other.line else f"among the rows{task}"
        yield Problem(row.line, f"the {row.split} {what} is in {other.split} too, {where}")
