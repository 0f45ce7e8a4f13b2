"""What makes a readable task's scores misleading: leaks, contradictions and unseen answers."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from logitbank.pipeline.data.prepared import question_only_scores
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.task import Problem, Task
from logitbank.pipeline.weights import imbalance_ratio


def findings(tasks: Sequence[Task], learnt: Iterable[str] = ()) -> list[dict[str, Any]]:
    """What `check` says of each task, given in the order in which they are learnt.

    `learnt` has the answers of retired training rows.
    """
    training = [row for task in tasks for row in task.rows if row.split == "train"]
    trained_on = {
        name: {getattr(row, name): row for row in reversed(training)}
        for name in ("image_key", "group")
    }
    known = set(learnt)
    reports = []
    for task in tasks:
        train, test = ([row for row in task.rows if row.split == s] for s in ("train", "test"))
        known.update(row.answer for row in train)
        doubts = [*_contradictions(task.rows), *_leaks(test, trained_on)]
        floor = question_only_scores(train, test) if train else None
        reports.append(
            {
                "task": str(task.folder),
                "rows": task.listed_rows,
                "images": len({row.image_key for row in task.rows}),
                "splits": dict(Counter(row.split for row in task.rows)),
                "answers": dict(task.listed_answers.most_common()),
                "imbalance": imbalance_ratio(Counter(row.answer for row in train))
                if train
                else None,
                "question_only_accuracy": floor and floor["accuracy"],
                "errors": [asdict(problem) for problem in task.problems],
                "warnings": [asdict(p) for p in sorted(doubts, key=lambda p: p.line or 0)],
                "notes": [asdict(problem) for problem in _notes(task, train, test, known)],
            }
        )
    return reports


def _contradictions(rows: Sequence[Row]) -> Iterator[Problem]:
    first: dict[str, Row] = {}
    for row in rows:
        if (other := first.setdefault(row.key, row)).answer != row.answer:
            yield Problem(
                row.line,
                f"the answer {row.answer!r} contradicts {other.answer!r} on line {other.line}, "
                "for the same image and question",
            )


def _leaks(test: Sequence[Row], trained_on: dict[str, dict[str, Row]]) -> Iterator[Problem]:
    """One problem for each image or group, at its first test row."""
    for name, training in trained_on.items():
        for value, row in {getattr(row, name): row for row in reversed(test)}.items():
            if value and (other := training.get(value)):
                what = f"group {value!r}" if name == "group" else f"image {row.image}"
                where = "" if other.folder == row.folder else f" of {other.folder}"
                yield Problem(
                    row.line, f"the test {what} is in train too, on line {other.line}{where}"
                )


def _notes(task: Task, train: list[Row], test: list[Row], known: set[str]) -> Iterator[Problem]:
    for name, rows in (("train", train), ("test", test)):
        if task.rows and not rows:
            yield Problem(None, f"there are no {name} rows")
    unseen = [row for row in test if row.answer not in known]
    counts = Counter(row.answer for row in unseen)
    for row in unseen:
        if count := counts.pop(row.answer, 0):
            wrong = f"so {count:,} test row{'s' * (count > 1)} will count as wrong"
            yield Problem(
                row.line, f"no training row so far has the answer {row.answer!r}, {wrong}"
            )
