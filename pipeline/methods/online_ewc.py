"""Online EWC: a quadratic penalty for moving the weights that old tasks needed."""

from __future__ import annotations

from types import MappingProxyType
from typing import TYPE_CHECKING

from logitbank.pipeline.settings import MethodOptions, Positive, Share
from logitbank.pipeline.training.method import Method

if TYPE_CHECKING:
    from torch import Tensor

    from logitbank.pipeline.students.base import Student
    from logitbank.pipeline.training.dataset import Batch


class OnlineOptions(MethodOptions):
    strength: Positive = 300.0
    decay: Share = 1.0


class OnlineEwc(Method):
    name = "online-ewc"
    keeps = "the last student; one Fisher value for each weight"
    Options = OnlineOptions
    with_pooling = MappingProxyType({"strength": 3000, "rate_factor": 0.3})
    candidates = (
        {"strength": 3000, "rate_factor": 0.3},
        {"strength": 10000, "rate_factor": 1},
        {"strength": 10000, "rate_factor": 0.3},
        {"strength": 1000, "rate_factor": 0.1},
    )
    starts_plainly = True
    # Its `finish` changes no answer.
    validation_scores = Method.validation_scores

    def loss(self, student: Student, batch: Batch) -> Tensor:
        from logitbank.pipeline.training.fisher import penalty

        held = self.options.strength * penalty(student, self.state)
        return super().loss(student, batch) + self.dataset.term("penalty", held)

    def finish(self, student: Student) -> None:
        from logitbank.pipeline.training.fisher import anchor, fisher, old_part

        values = fisher(student, self.dataset.shuffled())
        for name, value in values.items():
            if (old := self.state.get(f"fisher.{name}")) is not None:
                old_part(value, old).add_(self.options.decay * old)
        self.state.update(anchor(student, values))
