"""One step's rows and cached teachers, as tensors, and equation 2 over them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from logitbank.cache.features import Features
from logitbank.pipeline.losses import distillation_loss
from logitbank.pipeline.runs import Run
from logitbank.pipeline.students.base import Student


@dataclass(frozen=True)
class Batch:
    positions: Tensor  # in the lesson's rows
    patches: Tensor
    questions: Sequence[str]
    labels: Tensor  # columns of the student's head


class Lesson:
    def __init__(self, run: Run, student: Student) -> None:
        self.run, self.rows, self.features = run, run.rows, Features(run.features)
        self.device = student.head.weight.device
        self._labels = student.columns([row.answer for row in run.rows])
        self._teachers = [
            (weight, student.columns(targets.answers), torch.tensor(targets.logits).to(self.device))
            for weight, targets in run.teachers
        ]

    def batch(self, positions: Tensor) -> Batch:
        rows = [self.rows[n] for n in positions.tolist()]
        patches = torch.from_numpy(self.features.read([row.image_key for row in rows]))
        questions = [row.question for row in rows]
        return Batch(positions, patches.to(self.device), questions, self._labels[positions])

    def shuffled(self) -> Iterator[Batch]:
        return map(self.batch, torch.randperm(len(self.rows)).split(self.run.train.batch_size))

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Equation 2. Each teacher is matched over the answers that it knows, and no others."""
        settings = self.run.distill
        loss = self.run.alpha * cross_entropy(logits, batch.labels)
        for weight, columns, cached in self._teachers:
            loss = loss + weight * distillation_loss(
                logits[:, columns],
                cached[batch.positions],
                settings.temperature,
                settings.scale_by_temperature,
            )
        return loss
