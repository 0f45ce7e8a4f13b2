"""One step's rows, features and cached teachers, as tensors on the student's device."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from logitbank.cache.features import CHUNK_IMAGES, Features, view_files
from logitbank.cache.matrix import reader
from logitbank.cache.values import Values
from logitbank.pipeline.data.boxes import boxes_of
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.device import fits, send
from logitbank.pipeline.students.asked import Asked, frames_of
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.box_gradient import quick_box_losses
from logitbank.pipeline.students.prototypes import RestyledFeatures
from logitbank.pipeline.students.questions import questions_of, with_features
from logitbank.pipeline.students.words import QuestionTable
from logitbank.pipeline.training.inputs import RunInputs
from logitbank.pipeline.training.losses import TransferLoss, WeightedTeacher

Term = TypeVar("Term")
# Where batches go by frame, the most training rows of one frame that stay together.
ROWS_OF_A_FRAME = 8
REHEARSED_OF_A_FRAME = 4


@dataclass(frozen=True, kw_only=True)
class Batch(Asked):
    """Some of the step's training rows."""

    positions: Tensor  # in the dataset's rows
    labels: Tensor  # the true answers, as columns of the student's logits


@dataclass(frozen=True, kw_only=True)
class RehearsalBatch(Asked):
    """Some of the rows that a method asked a past student about, with its cached logits."""

    step: int  # of the past student
    columns: Tensor  # of the past student's answers, in the logits of the student in training
    logits: Tensor  # rows × the past student's answers


class PatchTable:
    """The features of a step's images, and of their augmented views.

    A GPU holds them all if they fit. A CPU reads each batch from the files, which runs can share.
    """

    def __init__(self, files: Sequence[Features], views: int, device: torch.device) -> None:
        by_view = [[file, *map(Features, view_files(file.path, views))] for file in files]
        self._files_of = {key: of_views for of_views in by_view for key in of_views[0].keys}
        # Sorted, as batches by frame go by these places, and must not depend on the task's order.
        self._keys, self._views, self._device = sorted(self._files_of), views, device
        self._places = {key: n for n, key in enumerate(self._keys)}
        # Every image as it is, and then every image in each view.
        count, self._held = (1 + views) * len(self._keys), None
        size = 4 * count * files[0].patches * files[0].width
        if device.type != "cpu" and fits(size, device):
            self._held = torch.empty(count, files[0].patches, files[0].width, device=device)
            # A few at a time, as the host makes several copies of what it reads and sends.
            for some in torch.arange(count).split(CHUNK_IMAGES):
                self._held[some[0] : some[-1] + 1] = self._read(some)

    def places(self, image_keys: Sequence[str]) -> Tensor:
        return torch.tensor([self._places[key] for key in image_keys])

    def at(self, places: Tensor) -> Tensor:
        if self._held is None:
            return self._read(places)
        return self._held.index_select(0, send(places, self._device))

    def in_any_view(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """The features of each image in a random view, and that view's number. 0 is the image."""
        views = torch.randint(1 + self._views, places.shape) if self._views else 0 * places
        return self.at(places + len(self._keys) * views), views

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
        # Views × rows × 4, with the image itself first.
        self._boxes = None
        if run.has_boxes:
            views = range(1 + len(run.views))
            self._boxes = torch.from_numpy(np.stack([boxes_of(run.rows, n) for n in views]))
        # The attention and the boxes of the rows in the last call of `logits`.
        self._looked: list[tuple[Tensor, Tensor]] = []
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

    def epoch_order(self) -> Tensor:
        """Every row's position, in the random order of one epoch."""
        shuffled = torch.randperm(len(self.rows))
        if not self.run.by_frame:
            return shuffled
        images, order = self._images[shuffled].sort(stable=True)
        frames = shuffled[order].split(images.unique_consecutive(return_counts=True)[1].tolist())
        pieces = [piece for rows in frames for piece in rows.split(ROWS_OF_A_FRAME)]
        return torch.cat([pieces[n] for n in torch.randperm(len(pieces)).tolist()])

    def batch(self, positions: Tensor) -> Batch:
        """The training rows at these positions."""
        there = send(positions, self.device)
        images, frames = self._images[positions], torch.arange(len(positions))
        if self.run.by_frame:
            images, frames = images.unique(return_inverse=True)
        patches, views = self._patches.in_any_view(images)
        boxes = None if self._boxes is None else self._boxes[views[frames], positions]
        return Batch(
            patches,
            self._questions.some(positions.tolist(), there),
            frames=send(frames, self.device) if self.run.by_frame else None,
            boxes=None if boxes is None else send(boxes, self.device),
            positions=there,
            labels=self.labels[there],
        )

    def shuffled(self) -> Iterator[Batch]:
        """The batches of one epoch."""
        return map(self.batch, self.epoch_order().split(self.run.training.batch_size))

    def rehearsal_batches(self, count: int) -> Iterator[RehearsalBatch]:
        """For each past student that the method gave rows to, `count` random ones of them."""
        # A frame's rows stand together, so rows in a run mostly share one.
        length = REHEARSED_OF_A_FRAME if self.run.by_frame else 1
        for step, rehearsal in self.run.rehearsals.items():
            starts = torch.randint(len(rehearsal.rows), (math.ceil(count / length), 1))
            drawn = (starts + torch.arange(length)).flatten()[:count].numpy() % len(rehearsal.rows)
            rows = [rehearsal.rows[n] for n in drawn]
            (keys, frames), restyled = frames_of(rows, self.device), self._restyled.get(step)
            yield RehearsalBatch(
                send(restyled.read(keys), self.device) if restyled else self.patches(keys),
                self.questions([row.question for row in rows]),
                frames,
                step=step,
                columns=self._columns(rehearsal.targets.answers),
                logits=self.tensor(self._rehearsed[step][drawn]),
            )

    def logits(self, student: Student, batch: Batch, *others: Asked) -> Sequence[Tensor]:
        """The logits of the batch and of any other rows, from one pass that `box_loss` shares."""
        parts, sizes = (batch, *others), [len(part.questions) for part in (batch, *others)]
        states, attention = student.represent_frames(batch.followed_by(*others))
        if attention is not None:
            pairs = zip(attention.split(sizes), parts, strict=True)
            self._looked = [(seen, part.boxes) for seen, part in pairs if part.boxes is not None]
        return student.head(states).split(sizes)

    def box_loss(self, student: Student, batch: Batch) -> Tensor | int:
        """The term by which boxes guide attention, after the method's loss on this batch."""
        if batch.boxes is not None and not self._looked:
            self.logits(student, batch)
        looked, self._looked = self._looked, []
        if not looked:
            return 0
        losses = quick_box_losses(*map(torch.cat, zip(*looked, strict=True)))
        return self.term("boxes", self.run.box_weight * losses.mean())

    def transfer_loss(self, student: Student) -> Tensor | int:
        """The `TransferLoss` of a random batch of transfer rows, or 0 if the run has none."""
        return self._transfer_loss(student, self._augmented) if self._transfer_loss else 0

    def term(self, name: str, value: Term) -> Term:
        """Note a weighted part of the batch's loss for the curves, and return it."""
        if isinstance(value, Tensor):
            self.terms[name] = value.detach()
        return value

    def _augmented(self, image_keys: Sequence[str]) -> Tensor:
        return self._patches.in_any_view(self._patches.places(image_keys))[0]

    def _question_table(self, rows: Sequence[Row]) -> QuestionTable:
        return QuestionTable(questions_of(rows, self.question_features, self.device), self.device)
