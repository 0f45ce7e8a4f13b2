"""A trained student's answers for many rows, from features that go through the bank."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import torch

from logitbank.cache.bank import Bank
from logitbank.cache.features import Features
from logitbank.cache.files import scratch_in
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.encoders import Encoders
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.students.loading import logits_of

# After these comes `p(ANSWER)` for each of the student's answers.
COLUMNS = ("image", "question", "answer", "prediction", "probability")


def predict(
    checkpoint: Checkpoint,
    student: Student,
    rows: Sequence[Row],
    bank: Bank,
    workers: Workers | None = None,
) -> pd.DataFrame:
    """A line for each row, in their order. `student` is the checkpoint's, loaded."""
    # In the bank, where `retire` finds what a killed run has left.
    with scratch_in(
        bank.root if bank.writable else Path(tempfile.gettempdir()), "predict"
    ) as scratch:
        Encoders.saved_with(checkpoint, bank).write(rows, scratch / "features.h5", bank, workers)
        features = Features(scratch / "features.h5")
        checkpoint.require_encoder(features)
        chances = torch.from_numpy(logits_of(student, rows, features)).softmax(1).numpy()
    predicted = [student.answers[n] for n in chances.argmax(1)]
    lines = [
        (row.image, row.question, row.truth_for(best), best, chance)
        for row, best, chance in zip(rows, predicted, chances.max(1), strict=True)
    ]
    each = pd.DataFrame(chances, columns=[f"p({answer})" for answer in student.answers])
    return pd.concat([pd.DataFrame(lines, columns=list(COLUMNS)), each], axis=1)


def are_prediction_columns(columns: Sequence[str]) -> bool:
    first, rest = tuple(columns[: len(COLUMNS)]), columns[len(COLUMNS) :]
    return first == COLUMNS and bool(rest) and all(name.startswith("p(") for name in rest)
