"""What `check` finds in readable tasks: leaks, contradictions, and unseen or scarce answers."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.boxes import box_fault
from logitbank.pipeline.data.rows import UNLABELLED, Row, grouped, in_split
from logitbank.pipeline.data.scores import Floor
from logitbank.pipeline.data.splits.overlap import Overlap, overlaps
from logitbank.pipeline.data.task import OVERLAP_NOTE, Problem, Task, list_problems
from logitbank.pipeline.data.text import counted
from logitbank.pipeline.weights import imbalance_ratio

# An answer is scarce with fewer training images than this, if its question has twice as many.
ENOUGH_IMAGES = 5
SCARCE_SHOWN = 3  # of a question's answers


@dataclass
class Leaks:
    errors: list[Problem] = field(default_factory=list)
    # Overlap that is declared, or that lies wholly within frozen steps.
    allowed: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Findings:
    """What `check` says of one task. Its fields are the keys of `check --json`."""

    task: str
    rows: int
    images: int
    splits: dict[str, int]  # the number of rows in each
    split: str  # how the split was made
    overlap: list[str]  # that is allowed, in words
    answers: dict[str, int]
    added_answers: list[str]  # the possible answers that no training row has
    types: dict[str, int]
    imbalance: float | None
    question_only_accuracy: float | None
    unanswerable: int  # test rows whose answer no training row has
    errors: list[Problem]
    warnings: list[Problem]
    notes: list[Problem]


def find_leaks(tasks: Sequence[Task], involving: int | None = None) -> list[Leaks]:
    """The leaks of each of a project's tasks. An error goes to a task that can still be edited.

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
    """What to do about the overlap in `task`, which can be edited."""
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


def findings(tasks: Sequence[Task], learnt: Iterable[str] = ()) -> list[Findings]:
    """What `check` says of each task, given in the order in which they are learnt.

    `learnt` has the answers of retired training rows.
    """
    known = set(learnt)
    reports = []
    for task, leaks in zip(tasks, find_leaks(tasks), strict=True):
        train, test = in_split(task.rows, "train"), in_split(task.rows, "test")
        counts = Counter(row.answer for row in train)
        known.update(counts)
        # A frozen step's rows can no longer be mended.
        doubts = [] if task.frozen else [*_contradictions(task.rows), *_unusable_boxes(task.rows)]
        floor = Floor.of(train).scores(test) if train else None
        reports.append(
            Findings(
                task=str(task.folder),
                rows=task.listed_rows + len(task.unlabelled),
                images=len({row.image_key for row in task.with_unlabelled}),
                splits=dict(Counter(row.split for row in task.with_unlabelled)),
                split=task.how_split,
                overlap=leaks.allowed,
                answers=dict(task.listed_answers.most_common()),
                added_answers=[name for name in task.possible_answers if name not in counts],
                types=dict(Counter(row.type for row in task.rows if row.type).most_common()),
                imbalance=imbalance_ratio(counts) if train else None,
                question_only_accuracy=floor["accuracy"] if floor else None,
                unanswerable=len(_unanswerable(test, known)),
                errors=[*task.problems, *leaks.errors],
                warnings=doubts,
                notes=list(_notes(task, train, test, known)),
            )
        )
    return reports


def _contradictions(rows: Sequence[Row]) -> Iterator[Problem]:
    first: dict[str, Row] = {}
    for row in rows:
        if (other := first.setdefault(row.key, row)).answer != row.answer:
            yield Problem.at(
                row,
                "a second answer to the same image and question",
                f"the answer {row.answer!r} contradicts {other.answer!r} on {other.where}, "
                "for the same image and question",
            )


def _unusable_boxes(rows: Sequence[Row]) -> list[Problem]:
    """They are no errors, as only a model that learns from boxes refuses them."""
    faults = ((row, box_fault(row)) for row in rows)
    return [Problem.at(row, "a box that cannot be used", fault) for row, fault in faults if fault]


def _unanswerable(test: list[Row], known: set[str]) -> list[Row]:
    return [row for row in test if known.isdisjoint([row.answer, *row.also_accepted])]


def _notes(task: Task, train: list[Row], test: list[Row], known: set[str]) -> Iterator[Problem]:
    for name, rows in (("train", train), ("test", test)):
        if task.rows and not rows:
            yield Problem(None, f"there are no {name} rows")
    if task.left_out:
        yield Problem(
            None,
            f"the drawn split holds out the video or image of {task.left_out[0].image}, so "
            f"{counted(len(task.left_out), 'unlabelled row')} will be left out",
        )
    for answer, rows in grouped(_unanswerable(test, known), lambda row: row.answer).items():
        wrong = f"so {counted(len(rows), 'test row')} will count as wrong"
        message = f"no training row so far has the answer {answer!r}, {wrong}"
        yield Problem.at(rows[0], "a test answer that no training row has", message)
    yield from _scarce_answers(task.rows, known)


def _scarce_answers(rows: Sequence[Row], known: set[str]) -> list[Problem]:
    """A note for each question that has some, the one with the most such rows first."""
    found: list[tuple[int, Problem]] = []
    for question, asked in grouped(rows, lambda row: row.question).items():
        learnt = {(row.answer, row.image_key) for row in in_split(asked, "train")}
        if (total := len({image for _, image in learnt})) < 2 * ENOUGH_IMAGES:
            continue
        images = Counter(answer for answer, _ in learnt)
        # An answer that no training row has at all has a note of its own.
        scarce = [r for r in asked if r.answer in known and images[r.answer] < ENOUGH_IMAGES]
        if answers := [answer for answer, _ in Counter(r.answer for r in scarce).most_common()]:
            listed = [f"{answer!r} ({images[answer]})" for answer in answers[:SCARCE_SHOWN]]
            if more := len(answers[SCARCE_SHOWN:]):
                listed.append(f"and {counted(more, 'more answer')}")
            message = f"{question!r} has {counted(total, 'training image')}, but too few for "
            kind = f"a question with under {ENOUGH_IMAGES} training images of an answer"
            found.append((len(scarce), Problem.at(scarce[0], kind, message + ", ".join(listed))))
    return [note for _, note in sorted(found, key=lambda pair: -pair[0])]
