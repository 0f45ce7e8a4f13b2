"""One step's rows, features and cached teachers, as tensors on the student's device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from logitbank.cache.features import Features, view_files
from logitbank.cache.matrix import reader
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.device import fits, send
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.prototypes import RestyledFeatures
from logitbank.pipeline.students.questions import questions_of, with_features
from logitbank.pipeline.students.words import QuestionTable
from logitbank.pipeline.training.inputs import RunInputs
from logitbank.pipeline.training.losses import TransferLoss, WeightedTeacher

Term = TypeVar("Term")


@dataclass(frozen=True)
class Batch:
    """Some of the step's training rows."""

    positions: Tensor  # in the dataset's rows
    patches: Tensor  # rows × patches × features
    questions: Sequence[str]
    labels: Tensor  # the true answers, as columns of the student's logits


@dataclass(frozen=True)
class RehearsalBatch:
    """Some of the rows that a method asked a past student about, with its cached logits."""

    step: int  # of the past student
    patches: Tensor
    questions: Sequence[str]
    columns: Tensor  # of the past student's answers, in the logits of the student in training
    logits: Tensor  # rows × the past student's answers


class PatchTable:
    """The features of a step's images, and of their augmented views.

    A GPU holds them all if they fit. A CPU reads each batch from the files, which runs can share.
    """

    def __init__(self, files: Sequence[Features], views: int, device: torch.device) -> None:
        by_view = [[file, *map(Features, view_files(file.path, views))] for file in files]
        self._files_of = {key: of_views for of_views in by_view for key in of_views[0].keys}
        self._keys, self._views, self._device = list(self._files_of), views, device
        self._places = {key: n for n, key in enumerate(self._keys)}
        # Every image as it is, and then every image in each view.
        count, self._held = (1 + views) * len(self._keys), None
        size = 4 * count * files[0].patches * files[0].width
        if device.type != "cpu" and fits(size, device):
            self._held = self._read(torch.arange(count))

    def places(self, image_keys: Sequence[str]) -> Tensor:
        return torch.tensor([self._places[key] for key in image_keys])

    def at(self, places: Tensor) -> Tensor:
        if self._held is None:
            return self._read(places)
        return self._held.index_select(0, send(places, self._device))

    def in_any_view(self, places: Tensor) -> Tensor:
        """The features of each image as it is or in one of its views, all equally likely."""
        if self._views:
            places = places + len(self._keys) * torch.randint(1 + self._views, places.shape)
        return self.at(places)

    def _read(self, places: Tensor) -> Tensor:
        views, numbers = np.divmod(places.numpy(), len(self._keys))
        keys = [self._keys[n] for n in numbers]
        files = [self._files_of[key][view] for key, view in zip(keys, views, strict=True)]
        if len(set(files)) == 1:
            return send(files[0].read(keys), self._device)
        values = [file.read([key]) for file, key in zip(files, keys, strict=True)]
        return send(np.concatenate(values), self._device)


class StepDataset:
    """It serves a method's batches, and notes the terms of their loss for the curves."""

    def __init__(self, run: RunInputs, student: Student) -> None:
        self.run, self.rows, self.device = run, run.rows, student.head.weight.device
        self._columns, self.answer_count = student.columns, len(student.answers)
        files = [Features(file) for file in run.features]
        files += [Features(run.transfer.features)] if run.transfer else []
        # By question key. Past students have those of old questions, so no old task need be read.
        self.question_features = run.parent.held_questions() if run.parent else {}
        self._restyled = {}
        for step, rehearsal in run.rehearsals.items():
            if restyling := rehearsal.restyling:
                self._restyled[step] = RestyledFeatures(restyling)
                self.question_features |= restyling.student.held_questions()
        for file in files:
            self.question_features |= file.questions
        self.validation = [(task.rows, Features(task.features)) for task in run.validation]
        self.labels = student.columns([row.answer for row in run.rows])
        # The terms of the last batch's loss, by name.
        self.terms: dict[str, Tensor] = {}
        self._patches = PatchTable(files, len(run.views), self.device)
        self._images = self._patches.places([row.image_key for row in run.rows])
        self._questions = self._question_table(run.rows)
        self._rehearsed = {
            step: reader(rehearsal.targets.logits) for step, rehearsal in run.rehearsals.items()
        }
        self._transfer_loss = None
        if run.transfer:
            questions, size = self._question_table(run.transfer.rows), run.training.batch_size
            self._transfer_loss = TransferLoss(run.transfer, questions, student, size)

    def tensor(self, values: Values) -> Tensor:
        return send(torch.tensor(values), self.device)

    def patches(self, image_keys: Sequence[str]) -> Tensor:
        """The features of these images, never augmented, as a batch's may be."""
        return self._patches.at(self._patches.places(image_keys))

    def questions(self, texts: Sequence[str]) -> list[str]:
        """The texts as a student takes them: with their features, if there is a text encoder."""
        return with_features(texts, self.question_features, self.device)

    def teachers(self) -> list[WeightedTeacher]:
        """The cached teachers of the training rows, as `MultiTeacherLoss` takes them."""
        return [
            (self.tensor(weights), self._columns(targets.answers), reader(targets.logits))
            for weights, targets in self.run.teachers
        ]

    def batch(self, positions: Tensor) -> Batch:
        """The training rows at these positions."""
        listed, there = positions.tolist(), send(positions, self.device)
        patches = self._patches.in_any_view(self._images[positions])
        return Batch(there, patches, self._questions.some(listed, there), self.labels[there])

    def shuffled(self) -> Iterator[Batch]:
        """The batches of one epoch."""
        return map(self.batch, torch.randperm(len(self.rows)).split(self.run.training.batch_size))

    def rehearsal_batches(self, count: int) -> Iterator[RehearsalBatch]:
        """For each past student that the method gave rows to, `count` random ones of them."""
        for step, rehearsal in self.run.rehearsals.items():
            drawn = torch.randint(len(rehearsal.rows), (count,)).numpy()
            rows = [rehearsal.rows[n] for n in drawn]
            keys, restyled = [row.image_key for row in rows], self._restyled.get(step)
            yield RehearsalBatch(
                step=step,
                patches=send(restyled.read(keys), self.device) if restyled else self.patches(keys),
                questions=self.questions([row.question for row in rows]),
                columns=self._columns(rehearsal.targets.answers),
                logits=self.tensor(self._rehearsed[step][drawn]),
            )

    def transfer_loss(self, student: Student) -> Tensor | int:
        """The `TransferLoss` of a random batch of transfer rows, or 0 if the run has none."""
        return self._transfer_loss(student, self._augmented) if self._transfer_loss else 0

    def term(self, name: str, value: Term) -> Term:
        """Note a weighted part of the batch's loss for the curves, and return it."""
        if isinstance(value, Tensor):
            self.terms[name] = value.detach()
        return value

    def _augmented(self, image_keys: Sequence[str]) -> Tensor:
        return self._patches.in_any_view(self._patches.places(image_keys))

    def _question_table(self, rows: Sequence[Row]) -> QuestionTable:
        return QuestionTable(questions_of(rows, self.question_features, self.device), self.device)
