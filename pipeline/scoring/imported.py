"""Features and teacher scores that came with a task, in place of a model's."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from logitbank.cache.errors import DamageError, LogitbankError
from logitbank.cache.features import LABELS, Features, QuestionCells, write_features
from logitbank.cache.keys import digest
from logitbank.cache.selection import LooseCells
from logitbank.cache.store import Store, write_store
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.scoring.publishing import teacher_accuracy

FEATURES, SCORES = "features.h5", "teacher.zarr"


def imported_features(task: Path) -> Features:
    if not (task / FEATURES).is_file():
        raise LogitbankError(
            f"`features.encoder` is {IMPORTED}, and {task} has no {FEATURES}. Two encoders' "
            "features cannot be mixed: import every task's features, or every task's images."
        )
    return Features(task / FEATURES)


def imported_scores(task: Path) -> Store:
    if not (task / SCORES).is_dir():
        raise LogitbankError(
            f"{task} has no {SCORES}, and no teacher is set that sees its images. Import it "
            "with its scores or its images, or choose methods that need no VLM."
        )
    return Store(task / SCORES)


def copy_features(
    task: Path, rows: Sequence[Row], out: Path, questions: QuestionCells | None = None
) -> None:
    source, keys = imported_features(task), list(dict.fromkeys(row.image_key for row in rows))
    cells = LooseCells(keys, LABELS, lambda part: source.read(keys[part])[:, None])
    # The file's checksum keys the students, and another release would write other bytes.
    if not _is_copy(out, source, keys, questions):
        write_features(out, cells, source.encoder, source.fingerprint, questions)


def _is_copy(
    path: Path, source: Features, keys: list[str], questions: QuestionCells | None
) -> bool:
    try:
        copy = Features(path)
    except DamageError:
        return False
    asked = (questions.fingerprint, list(questions.cells.keys)) if questions else (None, [])
    if (copy.text.get("fingerprint"), list(copy.questions)) != asked:
        return False
    return (copy.keys, copy.fingerprint) == (keys, source.fingerprint) and all(
        np.array_equal(values[:, 0], source.read(some)) for some, values in copy.chunks()
    )


def copy_scores(task: Path, rows: Sequence[Row], out: Path) -> None:
    source, keys = imported_scores(task), [row.key for row in rows]
    cells = LooseCells(keys, source.labels, lambda part: source.read(keys[part], array="loss"))
    write_scores(out, cells, rows, source.teacher)


def write_scores(
    out: Path, cells: LooseCells, rows: Sequence[Row], teacher: Mapping[str, object]
) -> None:
    about = {"teacher": teacher, "fingerprint": digest(teacher), "quantity": "loss", "tokens": {}}
    write_store(out, cells, about | {"accuracy": teacher_accuracy(cells, rows, "loss")})
