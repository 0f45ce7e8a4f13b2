"""A run: one method and seed at one step. Finished runs are kept in the bank, by content."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from logitbank.cache.bank import Bank
from logitbank.cache.keys import bytes_digest, digest
from logitbank.cache.shard import Values
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.settings import DistillSettings, StudentSettings, TrainSettings
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.training.method import Method
from logitbank.pipeline.training.targets import Targets


@dataclass(frozen=True)
class Run:
    method: type[Method]
    options: Any
    seed: int
    step: int
    rows: Sequence[Row]
    features: Sequence[Path]
    encoder: dict[str, Any]  # as `Features.description` gives it
    student: StudentSettings
    train: TrainSettings
    distill: DistillSettings
    own_features: Sequence[str | None] = ()  # `Features.own_values` of each file
    parent: Checkpoint | None = None
    alpha: float = 1.0
    teachers: Sequence[tuple[Values, Targets]] = ()  # each with a weight for each row
    rehearsal: tuple[Sequence[Row], Targets] | None = None

    @cached_property
    def key(self) -> str:
        """A digest of all that decides the result, and of nothing else."""
        teachers = [
            [list(targets.answers), bytes_digest(weights.tobytes() + targets.logits.tobytes())]
            for weights, targets in self.teachers
        ]
        if self.rehearsal:
            pairs, targets = self.rehearsal
            teachers.append([[row.key for row in pairs], bytes_digest(targets.logits.tobytes())])
        # The factor is in `train.rate` already, at the steps where it counts.
        options = self.options.model_dump(exclude={"rate_factor"})
        softening = [self.distill.temperature, self.distill.scale_by_temperature]
        return digest(
            {
                "code": self.method.code(),
                "run": [self.method.name, options, self.seed, self.step],
                "rows": [[row.key, row.answer] for row in self.rows],
                "encoder": [self.encoder["fingerprint"], list(self.own_features)],
                "settings": [self.student.model_dump(), self.train.model_dump()],
                "parent": self.parent and [self.parent.recipe, self.parent.files],
                "loss": [self.alpha, teachers, softening if teachers else None],
            }
        )

    @property
    def shared_start(self) -> "Run | None":
        """The plain run whose weights this one takes, where it would train exactly alike."""
        if self.parent or self.method is Method or not self.method.starts_plainly:
            return None
        return replace(self, method=Method, options=Method.Options())


def finished(run: Run, bank: Bank) -> Checkpoint:
    """The run's checkpoint in the bank, trained now if it is not there."""
    with bank.claim(run.key):
        if kept := Checkpoint.whole(bank.run(run.key)):
            return kept
        bank.require_writable()
        from logitbank.pipeline.training.trainer import train

        start = finished(run.shared_start, bank) if run.shared_start else None
        train(run, bank.run(run.key), bank.unfinished(run.key), start)
        return Checkpoint(bank.run(run.key))
