"""Experience replay: each batch is joined by as many rows from a reservoir of old ones."""

from __future__ import annotations

from types import MappingProxyType
from typing import TYPE_CHECKING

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
    Options = ReplayOptions
    with_pooling = MappingProxyType({"rate_factor": 0.5})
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
        drawn = torch.randperm(len(self._rows))[: len(batch.labels)]
        _, questions, answers = zip(*(self._rows[n] for n in drawn.tolist()), strict=True)
        patches = torch.cat([batch.patches, self.state["patches"][drawn]])
        labels = torch.cat([batch.labels, student.columns(answers)])
        logits = student(patches, [*batch.questions, *self.dataset.questions(questions)])
        loss = torch.nn.functional.cross_entropy(logits, labels)
        return self.dataset.term("true answers, with replay", loss)

    def finish(self, student: Student) -> None:
        import torch

        patches, seen = list(self.state.get("patches", [])), int(self.state.get("seen", 0))
        for n, row in enumerate(self.dataset.rows):
            full = len(patches) >= self.options.buffer
            slot = int(torch.randint(seen + n + 1, ())) if full else len(patches)
            if slot < self.options.buffer:
                patches[slot : slot + 1] = self.dataset.patches([row.image_key]).unbind()
                self._rows[slot : slot + 1] = [[row.image_key, row.question, row.answer]]
        seen += len(self.dataset.rows)
        self.state.update(
            patches=torch.stack(patches), rows=pack(self._rows), seen=torch.tensor(seen)
        )

    def held_images(self) -> list[str]:
        return sorted({image_key for image_key, _, _ in self._rows})

    def held_questions(self) -> list[str]:
        return [question for _, question, _ in self._rows]
