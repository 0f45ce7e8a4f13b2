"""What one project needs of a bank. Its stages add to this, and `gc` frees the rest."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from logitbank.cache.bank import Bank
from logitbank.cache.errors import DamageError
from logitbank.cache.keys import digest
from logitbank.cache.trained_model import TrainedModel
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.task import scan_task
from logitbank.pipeline.teachers.base import TeacherSpec
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.teachers.vlm_states import StatesSpec

Model = TypeVar("Model", bound=TrainedModel)


@dataclass
class Usage:
    """These teachers' cells on these rows, and all that is under a key in `whole`."""

    bank: Bank
    teachers: set[str] = field(default_factory=set)
    rows: set[str] = field(default_factory=set)
    whole: set[str] = field(default_factory=set)  # runs, and teachers whose rows cannot be told
    lacks_rows: bool = False  # a task has rows that could not be read

    def add_rows(self, rows: Iterable[Row]) -> None:
        self.rows.update(key for row in rows for key in row.bank_keys)

    def add_task(self, folder: Path) -> None:
        task = scan_task(folder, self.bank)
        self.add_rows(task.with_unlabelled)
        self.lacks_rows |= bool(task.problems)

    def add_teacher(self, spec: TeacherSpec) -> None:
        self.teachers.add(digest(spec.recipe))
        if isinstance(spec, StatesSpec):
            self.add_teacher(spec.vlm)
        if isinstance(spec, VlmSpec):
            self.teachers.update(spec.vision_fingerprints)
            if spec.adapter:
                self.whole.add(spec.adapter.run)
                self.rows.update(spec.adapter.trained_images)

    def has_met(self, model: TrainedModel) -> bool:
        """Whether it may have been trained on the rows so far."""
        return self.lacks_rows or not self.rows.isdisjoint(model.trained_images)

    def banked(self, kind: type[Model]) -> Iterator[Model]:
        return models_in(kind, self.bank.kept("runs"))


def models_in(kind: type[Model], folders: Iterable[Path]) -> Iterator[Model]:
    for folder in filter(kind.is_at, sorted(folders)):
        with suppress(DamageError):
            yield kind(folder)
