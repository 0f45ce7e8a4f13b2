"""What a student is trained from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from logitbank.cache.keys import digest
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.settings import DistillSettings, TrainSettings
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.students.own import Architecture
from logitbank.pipeline.training.targets import Targets
from logitbank.pipeline.training.transfer import Transfer


@dataclass(frozen=True)
class Validation:
    """One task's validation rows, and their features."""

    rows: Sequence[Row]
    features: Path

    @property
    def key(self) -> str:
        return digest(sorted([row.key, row.answer, *row.also_accepted] for row in self.rows))


@dataclass(frozen=True, kw_only=True)
class RunInputs:
    options: Any  # of the method
    seed: int
    step: int
    rows: Sequence[Row]
    features: Sequence[Path]
    encoder: dict[str, Any]  # as `Features.description` gives it
    student: Architecture
    training: TrainSettings
    distill: DistillSettings
    own_features: Sequence[str | None] = ()  # `Features.own_values` of each file
    views: Sequence[str] = ()  # the fingerprint of each augmented view
    parent: Checkpoint | None = None  # the student of the step before
    word_order: bool = True  # false only for a fitted teacher's heads that have no use for it
    alpha: float = 1.0
    teachers: Sequence[tuple[Values, Targets]] = ()  # each with a weight for each row
    rehearsal: tuple[Sequence[Row], Targets] | None = None
    transfer: Transfer | None = None
    validation: Sequence[Validation] = ()  # of the tasks so far, if it is scored after each epoch
