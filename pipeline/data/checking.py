"""What makes a readable task's scores misleading: leaks, contradictions and unseen answers."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from logitbank.pipeline.data.leaks import find_leaks
from logitbank.pipeline.data.prepared import question_only_scores
from logitbank.pipeline.data.problems import Problem
from logitbank.pipeline.data.rows import Row, grouped, in_split
from logitbank.pipeline.data.task import Task
from logitbank.pipeline.data.text import counted
from logitbank.pipeline.weights import imbalance_ratio


def findings(tasks: Sequence[Task], learnt: Iterable[str] = ()) -> list[dict[str, Any]]:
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
        doubts = [] if task.frozen else _contradictions(task.rows)
        floor = question_only_scores(train, test) if train else None
        reports.append(
            {
                "task": str(task.folder),
                "rows": task.listed_rows + len(task.unlabelled),
                "images": len({row.image_key for row in task.with_unlabelled}),
                "splits": dict(Counter(row.split for row in task.with_unlabelled)),
                "split": task.how_split,
                "overlap": leaks.allowed,
                "answers": dict(task.listed_answers.most_common()),
                "types": dict(Counter(row.type for row in task.rows if row.type).most_common()),
                "imbalance": imbalance_ratio(counts) if train else None,
                "question_only_accuracy": floor["accuracy"] if floor else None,
                "unanswerable": len(_unanswerable(test, known)),
                "errors": [asdict(problem) for problem in [*task.problems, *leaks.errors]],
                "warnings": [asdict(problem) for problem in doubts],
                "notes": [asdict(problem) for problem in _notes(task, train, test, known)],
            }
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
