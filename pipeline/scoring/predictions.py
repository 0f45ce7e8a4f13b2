"""A trained student's answers for many rows, from features that go through the bank."""

import logging
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from logitbank.cache.bank import Bank, default_bank, is_bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.files import scratch_in
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.task import Task
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.features import Encoders
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.students.factory import logits_of

# After these comes `p(ANSWER)` for each of the student's answers.
COLUMNS = ("image", "question", "answer", "prediction", "probability", "abstained")
log = logging.getLogger(__name__)


def rows_to_answer(task: Task, split: str) -> list[Row]:
    """The rows of a split. Those of `all` include each unlabelled frame that has a question."""
    if split != "all":
        return task.split(split)
    frames = [*task.unlabelled, *task.left_out]
    if unasked := [frame for frame in frames if not frame.question]:
        log.warning(
            "Warning: %s of the unlabelled frames, such as %s, have no question, and so get no "
            "answer. Give them one in the column `question`",
            f"{len(unasked):,}",
            unasked[0].image,
        )
    if not (rows := [*task.rows, *(frame for frame in frames if frame.question)]):
        raise LogitbankError(f"No row of {task.folder} has a question.")
    # Frames from unlabelled.csv have no line in the main table, and come last.
    return sorted(rows, key=lambda row: row.line or math.inf)


@contextmanager
def bank_for_predicting(given: Path | str | None) -> Iterator[Bank]:
    """The bank that is named, or the usual one if it exists, or else one that is not kept.

    Nobody who only asks for answers expects the images' features to stay in the current folder.
    """
    if given or os.environ.get("LOGITBANK_BANK") or is_bank(default_bank()):
        yield Bank(given)
    else:
        with scratch_in(Path(tempfile.gettempdir()), "logitbank") as scratch:
            yield Bank(scratch / "bank")


def predict(
    checkpoint: Checkpoint,
    student: Student,
    rows: Sequence[Row],
    bank: Bank,
    workers: Workers | None = None,
    abstain: bool = True,
) -> pd.DataFrame:
    """A line for each row, in their order. `student` is the checkpoint's, loaded."""
    if unasked := [row for row in rows if not row.question]:
        raise LogitbankError(f"The frame {unasked[0].image} has no question to answer.")
    scope, asked = checkpoint.scope, rows
    if abstain:
        wording = {text: scope.wording(text) for text in {row.question for row in rows}}
        asked = [replace(row, question=wording[row.question]) for row in rows]
    # In the bank, where `retire` finds what a killed run has left.
    with scratch_in(
        bank.root if bank.writable else Path(tempfile.gettempdir()), "predict"
    ) as scratch:
        Encoders.saved_with(checkpoint, bank).write(asked, scratch / "features.h5", bank, workers)
        features = Features(scratch / "features.h5")
        checkpoint.require_encoder(features)
        logits = logits_of(student, asked, features)
        means = features.mean_patches([row.image_key for row in rows])
    chances, reasons = scope.judge(logits, means, [row.question for row in rows])
    chances, lines = chances.astype(np.float32), []
    for row, of_row, reason in zip(rows, chances, reasons, strict=True):
        abstained = reason if abstain else ""
        best = "" if abstained else student.answers[of_row.argmax()]
        lines.append((row.image, row.question, row.truth_for(best), best, of_row.max(), abstained))
    each = pd.DataFrame(chances, columns=[f"p({answer})" for answer in student.answers])
    return pd.concat([pd.DataFrame(lines, columns=list(COLUMNS)), each], axis=1)


def are_prediction_columns(columns: Sequence[str]) -> bool:
    """Whether `predict` wrote them. Its tables had no column `abstained` before release 0.3.0."""
    named = tuple(name for name in columns if not name.startswith("p("))
    return len(named) < len(columns) and named in (COLUMNS, COLUMNS[:-1])
