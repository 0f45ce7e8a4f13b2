"""A trained student's answers for many rows, from features that go through the bank."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import torch

from logitbank.cache.bank import Bank
from logitbank.cache.features import Features
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.task import require_images
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.imported import copy_features
from logitbank.pipeline.scoring.publishing import cache_features, encode_questions
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.students.loading import logits_of
from logitbank.pipeline.teachers.encoder import EncoderSpec
from logitbank.pipeline.teachers.text_encoder import TextEncoderSpec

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
    with tempfile.TemporaryDirectory() as scratch:
        features = _features(checkpoint, rows, Path(scratch, "features.h5"), bank, workers)
        chances = torch.from_numpy(logits_of(student, rows, features)).softmax(1).numpy()
    lines = [
        (row.image, row.question, row.answer, student.answers[best], chance)
        for row, best, chance in zip(rows, chances.argmax(1), chances.max(1), strict=True)
    ]
    each = pd.DataFrame(chances, columns=[f"p({answer})" for answer in student.answers])
    return pd.concat([pd.DataFrame(lines, columns=list(COLUMNS)), each], axis=1)


def are_prediction_columns(columns: Sequence[str]) -> bool:
    first, rest = tuple(columns[: len(COLUMNS)]), columns[len(COLUMNS) :]
    return first == COLUMNS and bool(rest) and all(name.startswith("p(") for name in rest)


def _features(
    checkpoint: Checkpoint, rows: Sequence[Row], file: Path, bank: Bank, workers: Workers | None
) -> Features:
    folder, encoder, questions = checkpoint.folder, checkpoint.about["features"]["encoder"], None
    if checkpoint.text_encoder:
        text_encoder = TextEncoderSpec.saved_with(folder, checkpoint.text_encoder, bank)
        questions = encode_questions(text_encoder, rows, bank, workers)
    if encoder["kind"] == IMPORTED:
        copy_features(rows[0].folder, rows, file, questions)
    else:
        require_images(rows[0].folder, f"The student in {folder} needs them.")
        spec = EncoderSpec.saved_with(folder, encoder, bank)
        cache_features(spec, rows, file, bank, workers, questions)
    features = Features(file)
    checkpoint.require_encoder(features)
    return features
