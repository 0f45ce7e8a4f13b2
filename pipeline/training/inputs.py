"""What a student is trained from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from logitbank.cache.keys import digest
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.settings import (
    POOLING_KINDS,
    DistillSettings,
    StudentSettings,
    TrainSettings,
)
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.students.own import Architecture
from logitbank.pipeline.students.prototypes import Restyling
from logitbank.pipeline.teachers.encoders import EncoderSpec
from logitbank.pipeline.training.targets import Targets
from logitbank.pipeline.training.transfer import Transfer

WIDEST_SMALL = 256


def is_small(student: Architecture, has_top: bool) -> bool:
    """Whether it trains on the CPU even beside a GPU, which would only wait for its tiny steps.

    The student alone decides, so that its bytes do not depend on how many others are trained.
    """
    is_narrow = isinstance(student, StudentSettings) and student.width <= WIDEST_SMALL
    return is_narrow and student.kind in POOLING_KINDS and not has_top


@dataclass(frozen=True)
class Validation:
    """One task's validation rows, and their features."""

    rows: Sequence[Row]
    features: Path

    @property
    def key(self) -> str:
        return digest(sorted([row.key, row.answer, *row.also_accepted] for row in self.rows))


@dataclass(frozen=True)
class Rehearsal:
    """The rows that a method asked a past student about, and that student's logits on them."""

    rows: Sequence[Row]
    targets: Targets
    restyling: Restyling | None = None  # of the rows' images


@dataclass(frozen=True, kw_only=True)
class RunInputs:
    """The rows, features, settings and cached teachers of one method and seed at one step."""

    options: Any  # of the method
    seed: int
    step: int
    rows: Sequence[Row]
    features: Sequence[Path]
    encoder: dict[str, Any]  # as `Features.description` gives it
    student: Architecture
    training: TrainSettings
    distill: DistillSettings
    feature_values: Sequence[str | None] = ()  # each file's checksum, if its features are imported
    views: Sequence[str] = ()  # the fingerprint of each augmented view
    parent: Checkpoint | None = None  # the student of the step before
    word_order: bool = True  # false only for fitted heads that have no use for it
    by_frame: bool = False  # whether a batch takes the rows of a frame together
    box_weight: float = 0.0  # 0 where boxes cannot guide the student
    # The encoder whose top a new student starts from, if it has tuned blocks.
    pretrained: EncoderSpec | None = None
    alpha: float = 1.0
    teachers: Sequence[tuple[Values, Targets]] = ()  # each with a weight for each row
    rehearsals: Mapping[int, Rehearsal] = field(default_factory=dict)  # by the past student's step
    transfer: Transfer | None = None
    validation: Sequence[Validation] = ()  # of the tasks so far, if it is scored after each epoch
    # A list that is to be given each epoch's scores on those rows.
    epoch_scores: list[list[Values]] | None = None
    # Called after each epoch with the losses so far and the curves, as a checkpoint records them.
    after_epoch: Callable[[Sequence[float], Mapping[str, Any]], None] | None = None

    @property
    def is_small(self) -> bool:
        return is_small(self.student, "top" in self.encoder.get("encoder", ()))

    @property
    def has_boxes(self) -> bool:
        """Whether any of its rows has a box that guides the student."""
        return bool(self.box_weight) and any(row.box and row.size for row in self.rows)

    @property
    def answers(self) -> list[str]:
        """The answers that the step teaches: its rows', and any more of a transfer teacher's."""
        teachers = self.transfer.teachers if self.transfer else ()
        taught = {answer for _, targets in teachers for answer in targets.answers}
        return sorted(taught.union(row.answer for row in self.rows))
