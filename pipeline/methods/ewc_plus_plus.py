"""EWC++: the penalty of EWC, with Fisher values tracked while the student trains."""

from __future__ import annotations

from types import MappingProxyType
from typing import TYPE_CHECKING

from logitbank.pipeline.settings import Count, MethodOptions, Positive, Share
from logitbank.pipeline.training.method import Method

if TYPE_CHECKING:
    from torch import Tensor

    from logitbank.pipeline.students.base import Student
    from logitbank.pipeline.training.dataset import Batch


class TrackedOptions(MethodOptions):
    rate_factor: Positive = 0.3
    strength: Positive = 1000.0
    window: Count = 50
    recent_share: Share = 0.9


class EwcPlusPlus(Method):
    name = "ewc++"
    keeps = "the last student; two Fisher values for each weight"
    Options = TrackedOptions
    with_pooling = MappingProxyType({"rate_factor": 0.1})
    candidates = (
        {"strength": 1000, "rate_factor": 0.3},
        {"strength": 10000, "rate_factor": 1},
        {"strength": 10000, "rate_factor": 0.3},
        {"strength": 1000, "rate_factor": 0.1},
    )
    # Its `finish` changes no answer.
    validation_scores = Method.validation_scores

    def loss(self, student: Student, batch: Batch) -> Tensor:
        from logitbank.pipeline.training.fisher import fisher, penalty

        for name, value in fisher(student, [batch]).items():
            self.state[f"recent.{name}"] = value + self.state.get(f"recent.{name}", 0)
        self.state["batches"] = self.state.get("batches", batch.labels.new_zeros(())) + 1
        if self.state["batches"] == self.options.window:
            self._close_window(student)
        held = self.options.strength * penalty(student, self.state)
        return super().loss(student, batch) + self.dataset.term("penalty", held)

    def finish(self, student: Student) -> None:
        from logitbank.pipeline.training.fisher import anchor

        # A short task may never fill a window, and would otherwise leave no Fisher values.
        if "batches" in self.state:
            self._close_window(student)
        running = {name: self.state[f"running.{name}"] for name, _ in student.named_parameters()}
        least = min(float(value.min()) for value in running.values())
        span = max(float(value.max()) for value in running.values()) - least or 1.0
        self.state.update(anchor(student, {k: (v - least) / span for k, v in running.items()}))

    def _close_window(self, student: Student) -> None:
        from logitbank.pipeline.training.fisher import old_part

        batches = self.state.pop("batches")
        # A part of a window counts for that part, so a few last batches do not decide everything.
        share = 1 - (1 - self.options.recent_share) ** (float(batches) / self.options.window)
        for name, _ in student.named_parameters():
            running = share * self.state.pop(f"recent.{name}") / batches
            if (old := self.state.get(f"running.{name}")) is not None:
                old_part(running, old).add_((1 - share) * old)
            self.state[f"running.{name}"] = running
