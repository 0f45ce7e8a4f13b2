"""One step's rows and cached teachers, as tensors, and equation 2 over them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from logitbank.cache.batch import Values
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
        self.run, self.rows, self.device = run, run.rows, student.head.weight.device
        self._file_of = {key: file for file in map(Features, run.features) for key in file.keys}
        self._labels = student.columns([row.answer for row in run.rows])
        self._teachers = [
            (self.tensor(weights), student.columns(targets.answers), self.tensor(targets.logits))
            for weights, targets in run.teachers
        ]

    def tensor(self, values: Values) -> Tensor:
        return torch.tensor(values, device=self.device)

    def patches(self, image_keys: Sequence[str]) -> Tensor:
        return self.tensor(np.concatenate([self._file_of[key].read([key]) for key in image_keys]))

    def batch(self, positions: Tensor) -> Batch:
        rows = [self.rows[n] for n in positions.tolist()]
        patches = self.patches([row.image_key for row in rows])
        return Batch(positions, patches, [row.question for row in rows], self._labels[positions])

    def shuffled(self) -> Iterator[Batch]:
        return map(self.batch, torch.randperm(len(self.rows)).split(self.run.train.batch_size))

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Equation 2. Each teacher is matched over the answers that it knows, and no others."""
        loss = self.run.alpha * cross_entropy(logits, batch.labels)
        for weights, columns, cached in self._teachers:
            by_row = distillation_loss(
                logits[:, columns], cached[batch.positions], self.run.distill
            )
            loss = loss + (weights[batch.positions] * by_row).mean()
        return loss

    def rehearsal_loss(self, student: Student, count: int) -> Tensor | int:
        """Distillation on `count` rows drawn from the method's own, if it has any."""
        if not self.run.rehearsal:
            return 0
        pairs, targets = self.run.rehearsal
        drawn = torch.randint(len(pairs), (count,)).tolist()
        patches = self.patches([pairs[n].image_key for n in drawn])
        logits = student(patches, [pairs[n].question for n in drawn])
        known, cached = student.columns(targets.answers), self.tensor(targets.logits[drawn])
        return distillation_loss(logits[:, known], cached, self.run.distill).mean()
