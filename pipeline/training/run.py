"""A run: one method and seed at one step. Finished runs are kept in the bank, by content."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from logitbank.cache.bank import Bank
from logitbank.cache.features import Features
from logitbank.cache.keys import bytes_digest, digest
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.students.own import OwnStudent
from logitbank.pipeline.training.inputs import RunInputs
from logitbank.pipeline.training.method import Method
from logitbank.pipeline.training.once import TrainedOnce
from logitbank.pipeline.versions import raised


@dataclass(frozen=True, kw_only=True)
class Run(RunInputs, TrainedOnce[Checkpoint]):
    method: type[Method]
    result = Checkpoint

    @cached_property
    def key(self) -> str:
        teachers = [
            [list(targets.answers), bytes_digest(weights.tobytes() + targets.logits.tobytes())]
            for weights, targets in self.teachers
        ]
        if self.rehearsal:
            pairs, targets = self.rehearsal
            teachers.append([[row.key for row in pairs], bytes_digest(targets.logits.tobytes())])
        # The factor is in `training.rate` already, at the steps where it counts.
        options = self.options.model_dump(exclude={"rate_factor"})
        softening = [self.distill.temperature, self.distill.scale_by_temperature]
        text = [self.encoder["text"]["fingerprint"]] if "text" in self.encoder else []
        own = raised("row-gradients") if isinstance(self.student, OwnStudent) else {}
        return digest(
            {
                "code": self.method.code(),
                "run": [self.method.name, options, self.seed, self.step],
                "rows": [[row.key, row.answer] for row in self.rows],
                "encoder": [self.encoder["fingerprint"], list(self.own_features), *text],
                "settings": [self.student.model_dump(), self.training.recipe],
                "parent": self.parent and [self.parent.recipe, self.parent.files],
                "loss": [self.alpha, teachers, softening if teachers else None],
                **own,
                **({"validation": [own.key for own in self.validation]} if self.validation else {}),
                **({"views": list(self.views)} if self.views else {}),
                **({"transfer": self.transfer.key} if self.transfer else {}),
            }
        )

    @property
    def shared_start(self) -> "Run | None":
        """The plain run whose weights this one takes, where it would train exactly alike."""
        if self.parent or self.method is Method or not self.method.starts_plainly:
            return None
        return replace(self, method=Method, options=Method.Options())

    def train(self, out: Path, bank: Bank) -> dict[str, Any]:
        from logitbank.pipeline.runtime.device import device_name
        from logitbank.pipeline.training.trainer import train_student

        shared = self.shared_start
        start = Checkpoint(shared.finished(bank).folder, self.student) if shared else None
        first = shared or self._untaught
        return {
            "start": first.key if first else None,
            "method": self.method.name,
            "seed": self.seed,
            "step": self.step,
            "student": self.student.model_dump(),
            "features": self.encoder,
            "device": device_name(),
            **train_student(self.method, self._taught(bank), out, bank.unfinished(self.key), start),
        }

    @property
    def _untaught(self) -> "Run | None":
        """Where the transfer rows have no teacher, the run without them, which is to label them."""
        is_unlabelled = self.transfer and not self.transfer.teachers
        return replace(self, transfer=None) if is_unlabelled else None

    def _taught(self, bank: Bank) -> RunInputs:
        from logitbank.pipeline.training.trainer import own_labels

        if not (self.transfer and (untaught := self._untaught)):
            return self
        alone = Checkpoint(untaught.finished(bank).folder, self.student)
        answers = sorted({row.answer for row in self.rows})
        labels = own_labels(alone, self.transfer.rows, Features(self.transfer.features), answers)
        return replace(self, transfer=replace(self.transfer, teachers=[(1.0, labels)]))
