"""A student's features file: from its frozen encoders, or as it came with an imported task."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from logitbank.cache.bank import Bank
from logitbank.cache.errors import DamageError, LogitbankError
from logitbank.cache.features import LABELS, Features, QuestionCells, view_files, write_features
from logitbank.cache.keys import digest
from logitbank.cache.selection import LooseCells
from logitbank.cache.store import Store, write_store
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.task import require_images
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.publish import cache_views, encode_questions, teacher_accuracy
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.teachers.encoders import TextEncoderSpec
from logitbank.pipeline.teachers.own_encoder import AnyEncoderSpec, encoder_of

FEATURES, SCORES = "features.h5", "teacher.zarr"
log = logging.getLogger(__name__)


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


@dataclass(frozen=True)
class Encoders:
    """A student's image and text encoders, which together write its features file."""

    images: AnyEncoderSpec | None  # with none, the features are those that came with the task
    text: TextEncoderSpec | None
    views: int = 0  # the augmented views of each image that is trained on

    @classmethod
    def saved_with(cls, student: Checkpoint, bank: Bank) -> Self:
        text = student.text_encoder
        text_spec = TextEncoderSpec.saved_with(student.folder, text, bank) if text else None
        return cls(encoder_of(student, bank), text_spec)

    @property
    def images_only(self) -> Self:
        """The encoders of frames that are neither asked their own questions nor augmented."""
        return replace(self, text=None, views=0)

    @property
    def view_specs(self) -> list[AnyEncoderSpec]:
        numbers = range(1, self.views + 1)
        return [replace(self.images, view=n) for n in numbers] if self.images else []

    def recipes(self, task: Path) -> list[Any]:
        """All that decides the features of this task's rows."""
        images = self.images.recipe if self.images else imported_features(task).checksum
        return [
            images,
            self.text.recipe if self.text else None,
            *[spec.recipe for spec in self.view_specs],
        ]

    def passes(self, rows: Sequence[Row]) -> list[TeacherPass]:
        images = [TeacherPass.of_images(self.images, rows)] if self.images else []
        return [*images, TeacherPass.of_questions(self.text, rows)] if self.text else images

    def view_passes(self, rows: Sequence[Row]) -> list[TeacherPass]:
        return [TeacherPass.of_images(spec, rows) for spec in self.view_specs]

    def write(
        self, rows: Sequence[Row], out: Path, bank: Bank, workers: Workers | None = None
    ) -> list[Path]:
        """Write the rows' features. Returns `out`, and the file of each view beside it."""
        questions = encode_questions(self.text, rows, bank, workers) if self.text else None
        if not self.images:
            copy_features(rows[0].folder, rows, out, questions)
            return [out]
        require_images(rows[0].folder, f"{self.images.name} needs them, unlike `{IMPORTED}`.")
        specs, files = [self.images, *self.view_specs], [out, *view_files(out, self.views)]
        hits = cache_views(specs, rows, files, bank, workers, questions)
        log.info("%s, features of %s", self.images.name, hits[0].of_features("image"))
        for view, counts in enumerate(hits[1:], 1):
            log.info("Augmented view %d of %s", view, counts.of_features("image"))
        return files
