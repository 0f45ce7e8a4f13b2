"""A student's frozen encoders, and the features file that they give for some rows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from logitbank.cache.bank import Bank
from logitbank.cache.features import view_files
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.task import require_images
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.imported import copy_features, imported_features
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.publishing import cache_features, encode_questions
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.teachers.encoder import EncoderSpec
from logitbank.pipeline.teachers.text_encoder import TextEncoderSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Encoders:
    images: EncoderSpec | None  # with none, the features are those that came with the task
    text: TextEncoderSpec | None
    views: int = 0  # of each image that is trained on

    @classmethod
    def saved_with(cls, student: Checkpoint, bank: Bank) -> Self:
        images, text = student.about["features"]["encoder"], student.text_encoder
        is_imported = images["kind"] == IMPORTED
        return cls(
            None if is_imported else EncoderSpec.saved_with(student.folder, images, bank),
            TextEncoderSpec.saved_with(student.folder, text, bank) if text else None,
        )

    @property
    def view_specs(self) -> list[EncoderSpec]:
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
        """Returns `out`, and the file of each view beside it."""
        questions = encode_questions(self.text, rows, bank, workers) if self.text else None
        if not self.images:
            copy_features(rows[0].folder, rows, out, questions)
            return [out]
        require_images(rows[0].folder, f"{self.images.name} needs them, unlike `{IMPORTED}`.")
        hits = cache_features(self.images, rows, out, bank, workers, questions)
        log.info("Features, by %s: %s", self.images.name, hits)
        files = view_files(out, self.views)
        for spec, file in zip(self.view_specs, files, strict=True):
            log.info("View %d: %s", spec.view, cache_features(spec, rows, file, bank, workers))
        return [out, *files]
