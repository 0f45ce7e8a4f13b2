"""Experience replay: each batch is joined by as many rows from a reservoir of old ones."""

from __future__ import annotations

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, ClassVar

from logitbank.pipeline.data.boxes import boxes_of
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.settings import Count, MethodOptions, Positive
from logitbank.pipeline.training.method import Method, pack, unpack

if TYPE_CHECKING:
    from torch import Tensor

    from logitbank.pipeline.students.base import Student
    from logitbank.pipeline.training.dataset import Batch, StepDataset


class ReplayOptions(MethodOptions):
    rate_factor: Positive = 2.0
    buffer: Count = 500


class ExperienceReplay(Method):
    name = "er"
    keeps = "a buffer of old rows: features, question and answer"
    Options: ClassVar[type[ReplayOptions]] = ReplayOptions
    with_pooling = MappingProxyType({"rate_factor": 0.5})
    candidates = tuple({"rate_factor": factor} for factor in (0.5, 1.0, 0.25, 2.0))
    starts_plainly = True
    exemplar_free = False
    # Its `finish` changes no answer.
    validation_scores = Method.validation_scores

    def __init__(self, dataset: StepDataset, state: dict[str, Tensor]) -> None:
        super().__init__(dataset, state)
        # An image key, a question and an answer for each row of state["patches"].
        self._rows: list[list[str]] = unpack(state["rows"]) if state else []

    def loss(self, student: Student, batch: Batch) -> Tensor:
        import torch

        if not self._rows:
            return super().loss(student, batch)
        drawn = self._draw(len(batch.labels))
        labels = torch.cat([batch.labels, self._labels(student, drawn)])
        loss = torch.nn.functional.cross_entropy(self._logits_with(student, batch, drawn), labels)
        return self.dataset.term("true answers, with replay", loss)

    def finish(self, student: Student) -> None:
        self._refill()

    def held_images(self) -> list[str]:
        return sorted({image_key for image_key, _, _ in self._rows})

    def held_questions(self) -> list[str]:
        return [question for _, question, _ in self._rows]

    def _refill(self) -> list[int]:
        """Sample this task's rows into the reservoir, and return the slots that they took."""
        import torch

        filled = {}
        patches, seen = list(self.state.get("patches", [])), int(self.state.get("seen", 0))
        for n, row in enumerate(self.dataset.rows):
            full = len(patches) >= self.options.buffer
            slot = int(torch.randint(seen + n + 1, ())) if full else len(patches)
            if slot < self.options.buffer:
                patches[slot : slot + 1] = self.dataset.patches([row.image_key]).unbind()
                self._rows[slot : slot + 1] = [[row.image_key, row.question, row.answer]]
                filled[slot] = row
        seen += len(self.dataset.rows)
        self.state.update(
            patches=torch.stack(patches), rows=pack(self._rows), seen=torch.tensor(seen)
        )
        if self.dataset.run.has_boxes or "boxes" in self.state:
            self._keep_boxes(filled)
        return sorted(filled)

    def _keep_boxes(self, filled: Mapping[int, Row]) -> None:
        """Give each newly filled slot its row's box, or NaN if that has none."""
        boxes = self.state["patches"].new_full((len(self._rows), 4), math.nan)
        if (old := self.state.get("boxes")) is not None:
            boxes[: len(old)] = old
        boxes[list(filled)] = self.dataset.tensor(boxes_of(list(filled.values())))
        self.state["boxes"] = boxes

    def _draw(self, count: int) -> Tensor:
        import torch

        return torch.randperm(len(self._rows))[:count]

    def _questions(self, slots: Tensor) -> list[str]:
        return self.dataset.questions([self._rows[n][1] for n in slots.tolist()])

    def _labels(self, student: Student, slots: Tensor) -> Tensor:
        return student.columns([self._rows[n][2] for n in slots.tolist()])

    def _logits_with(self, student: Student, batch: Batch, slots: Tensor) -> Tensor:
        """The logits of the batch's rows and then of these old ones, from one pass."""
        import torch

        from logitbank.pipeline.students.asked import Asked

        boxes = self.state["boxes"][slots] if "boxes" in self.state else None
        old = Asked(self.state["patches"][slots], self._questions(slots), boxes=boxes)
        return torch.cat([*self.dataset.logits(student, batch, old)])
