"""Logits that were made elsewhere: from a table or an array into a store, which can then teach."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import bytes_digest, digest, key_array, row_key
from logitbank.cache.selection import LooseCells
from logitbank.cache.store import Store, write_store
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row, answer_name
from logitbank.pipeline.data.tables import cells
from logitbank.pipeline.data.tables.table import Record, sound_records
from logitbank.pipeline.data.task import Task
from logitbank.pipeline.data.text import counted
from logitbank.pipeline.defaults import ScoreKind
from logitbank.pipeline.scoring.publish import teacher_accuracy
from logitbank.pipeline.teachers.base import CallSize, Teacher, TeacherSpec

# The logit of an answer whose probability is 0.
RULED_OUT = -100


def write_logits(
    rows: Sequence[Row],
    answers: Sequence[str],
    logits: ArrayLike,
    out: Path,
    name: str,
    kind: ScoreKind | None = None,
) -> None:
    """Write a store of `logits`, which are rows × answers, or else what `kind` says.

    The order of the rows and of the answers does not change the store.
    """
    values = np.asarray(logits, np.float32)
    if values.shape != (len(rows), len(answers)) or not values.size:
        raise LogitbankError(
            f"The logits have the shape {values.shape}, for {counted(len(rows), 'row')} and "
            f"{counted(len(answers), 'answer')}. Give one logit for each pair."
        )
    names = [answer_name(answer) for answer in answers]
    if repeated := [answer for answer, count in Counter(names).items() if count > 1]:
        raise LogitbankError(f"The answer {repeated[0]!r} has two columns of logits. Keep one.")
    if not np.isfinite(values).all():
        n, column = np.argwhere(~np.isfinite(values))[0]
        raise LogitbankError(
            f"The logit of {answers[column]!r} for {_named(rows[n])} is {values[n, column]}. "
            f"Give a finite one, such as {RULED_OUT} for an answer that is ruled out."
        )
    if kind == "probabilities":
        values = _logarithms(values)
    elif not kind:
        # A further column, such as a time, must not hide what the answers' columns hold.
        of_task = np.isin(names, list({row.answer for row in rows}))
        _require_plainly_logits(values[:, of_task] if of_task.sum() > 1 else values)
    elif kind != "logits":
        raise LogitbankError(f"The values are `logits` or `probabilities`, and not {kind!r}.")
    keys, first, place = np.unique(
        key_array([row.key for row in rows]), return_index=True, return_inverse=True
    )
    if len(differing := np.flatnonzero((values != values[first[place]]).any(axis=1))):
        raise LogitbankError(f"{_named(rows[differing[0]])} has two sets of logits. Keep one.")
    values, labels = values[np.ix_(first, np.argsort(names))], sorted(names)
    content = bytes_digest(keys.tobytes() + values.tobytes())
    recipe = {"kind": "table", "answers": labels, "values": content}
    distinct = [rows[n] for n in first]
    table = LooseCells([row.key for row in distinct], labels, values.__getitem__)
    about = {
        "teacher": {"name": name, **recipe},
        "fingerprint": digest(recipe),
        "quantity": "logits",
        "accuracy": teacher_accuracy(table, distinct, "logits"),
        "tokens": {},
    }
    write_store(out, table, about)


def _require_plainly_logits(values: Values) -> None:
    """Refuse what may be a softmax's or a sigmoid's output, one-hot rows, or percentages."""
    # Level rows teach the same whichever they are.
    if values.min() < 0 or not np.ptp(values, axis=1).any():
        return
    # With room for rounding.
    if values.max() <= 1.001:
        evidence = "Every value is between 0 and 1"
    elif np.allclose(values.sum(axis=1), 100, atol=2):
        evidence = "Each row adds up to 100"
    else:
        return
    raise LogitbankError(
        f"{evidence}, so it seems that these are probabilities. Taken as logits, they would teach "
        "something else. Say which they are, with `--values probabilities` or `--values logits` "
        "(`values=` in Python)."
    )


def _logarithms(probabilities: Values) -> Values:
    """Logits whose softmax gives each answer its share of the row, whatever the row adds up to."""
    if (least := probabilities.min()) < 0:
        raise LogitbankError(
            f"The values include {least:g}, and no probability is negative. "
            "The logarithms of probabilities are `logits`."
        )
    with np.errstate(divide="ignore"):
        return np.log(probabilities).clip(min=RULED_OUT)


def read_logits(task: Task, file: Path) -> tuple[list[Row], list[str], Values]:
    """The task's rows that the table has, its answers, and their logits."""
    records = list(sound_records(file, ("image", "question"), ("answer", *cells.OPTIONAL)))
    if not records:
        raise LogitbankError(f"{file} has no rows.")
    known, columns = {row.answer for row in task.rows}, list(records[0].others)
    # Another task's answer is told from an id or a note by its fractions.
    answers = [
        column
        for column in columns
        if answer_name(column) in known or any(_is_fraction(r.others[column]) for r in records)
    ]
    if twice := [c for c in columns if c.rpartition(" (column ")[0] in answers]:
        raise LogitbankError(f"{file} has a second column for an answer: {twice[0]}. Keep one.")
    if len(known.intersection(map(answer_name, answers))) < min(2, len(known)):
        raise LogitbankError(
            f"{file} needs a column of logits for each answer, named as the answer. Its other "
            f"columns are {columns[:8]}, and the task's answers include {sorted(known)[:8]}."
        )
    names = Counter(Path(image).name for image in {row.image for row in task.rows})
    image_keys = {Path(r.path.name): r.image_key for r in task.rows if names[r.path.name] == 1}
    image_keys |= {path: r.image_key for r in task.rows for path in (r.path, Path(r.image))}
    by_key = {row.key: row for row in task.rows}
    rows = []
    for record in records:
        image, question = Path(cells.image_of(record.cells)), cells.question_of(record.cells)
        if not (row := by_key.get(row_key(image_keys.get(image, ""), question))):
            what = f"no question {question!r} about" if image in image_keys else "no image named"
            raise LogitbankError(f"{file}, {record.where}: the task has {what} {image}.")
        rows.append(row)
    logits = [[_logit(record, answer, file) for answer in answers] for record in records]
    return rows, answers, np.array(logits, np.float32)


@dataclass(frozen=True)
class StoreSpec(TeacherSpec, Teacher):
    """A store as a teacher, which can give only the cells that it has."""

    path: Path
    teacher: dict[str, Any]  # what the store records of the teacher that made it
    stored_quantity: str
    is_shortlisted: bool
    reads_images = False
    tolerance = math.inf  # nothing is computed
    call_size = CallSize(rows=2**16, gpu_rows=2**16, answers=2**31, usual_answers=128)

    @classmethod
    def at(cls, path: Path) -> "StoreSpec":
        store = Store(path)
        return cls(path.resolve(), store.teacher, store.quantity, bool(store.shortlist))

    @property
    def name(self) -> str:
        return self.teacher["name"]

    @property
    def recipe(self) -> dict[str, Any]:
        return {key: value for key, value in self.teacher.items() if key != "name"}

    @property
    def quantity(self) -> str:
        return self.stored_quantity

    @property
    def stored_at(self) -> Path:
        return self.path

    @property
    def answers(self) -> Sequence[str] | None:
        return self.recipe.get("answers")

    def check(self, rows: Sequence[Row], answers: Sequence[str]) -> None:
        store = Store(self.path)
        store.verify()
        keys = set(store.keys)
        if lacking := [row for row in rows if row.key not in keys]:
            raise LogitbankError(
                f"{self.path} lacks {len(lacking):,} of the rows that it is to teach, such as "
                f"{_named(lacking[0])}. Give each task a store of its own, as its `teacher`."
            )
        store.read([rows[0].key], answers)

    def load(self) -> "StoreSpec":
        return self

    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        values = Store(self.path).read([row.key for row in rows], answers, self.quantity)
        if self.is_shortlisted and np.isinf(values).any():
            raise LogitbankError(
                f"{self.path} has only some answers of each row, and not those that are needed "
                "here. Name the model that made it as the teacher: the store's scores are reused."
            )
        return values


def _logit(record: Record, answer: str, file: Path) -> float:
    text = record.others[answer]
    try:
        return _number(text)
    except ValueError:
        raise LogitbankError(
            f"{file}, {record.where}: the logit of {answer!r} is {text!r}. Give a number."
        ) from None


def _number(text: str) -> float:
    """The number in a cell. A comma is a decimal mark, as no logit has a thousands separator."""
    return float(text.replace("\N{MINUS SIGN}", "-").replace(",", "."))


def _is_fraction(text: str) -> bool:
    with suppress(ValueError):
        return not _number(text).is_integer()
    return False


def _named(row: Row) -> str:
    return f"{row.image}, {row.question!r}"
