"""One step's rows, features and cached teachers, as tensors on the student's device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from logitbank.cache.features import Features, view_files
from logitbank.cache.matrix import reader
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row, by_frame
from logitbank.pipeline.runtime.device import fits, send
from logitbank.pipeline.settings import DistillSettings
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.questions import questions_of, with_features
from logitbank.pipeline.students.words import QuestionTable
from logitbank.pipeline.training.inputs import RunInputs
from logitbank.pipeline.training.losses import MultiTeacherLoss, distillation_loss
from logitbank.pipeline.training.targets import Targets
from logitbank.pipeline.training.transfer import Transfer

QUESTIONS_A_FRAME = 4
TRUE_ANSWERS = "true answers"
Term = TypeVar("Term")


class PatchTable:
    """A GPU holds them if it can. A CPU reads each batch from the files, which runs can share."""

    def __init__(self, files: Sequence[Features], views: int, device: torch.device) -> None:
        by_view = [[file, *map(Features, view_files(file.path, views))] for file in files]
        self._files_of = {key: own for own in by_view for key in own[0].keys}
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
        """Each image as it is or in one of its views, all equally likely."""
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


class FrameSampler:
    def __init__(self, rows: Sequence[Row]) -> None:
        """The rows of each frame must stand together."""
        frames = by_frame(rows)
        self._image_keys = [frame[0].image_key for frame in frames]
        self._counts = torch.tensor([len(frame) for frame in frames])
        self._starts = self._counts.cumsum(0) - self._counts

    def draw(self, batch_size: int) -> tuple[list[str], Tensor, Tensor]:
        """Half as many frames as `batch_size`. Each drawn row's frame among them, and position."""
        frames = torch.randint(len(self._counts), (max(1, batch_size // 2),))
        frame_of = torch.arange(len(frames)).repeat_interleave(QUESTIONS_A_FRAME)
        offsets = torch.randint(2**31, frame_of.shape) % self._counts[frames][frame_of]
        positions = self._starts[frames][frame_of] + offsets
        return [self._image_keys[n] for n in frames.tolist()], frame_of, positions


@dataclass(frozen=True)
class Batch:
    positions: Tensor  # in the dataset's rows
    patches: Tensor
    questions: Sequence[str]
    labels: Tensor  # columns of the student's head


class StepDataset:
    def __init__(self, run: RunInputs, student: Student) -> None:
        self.run, self.rows, self.device = run, run.rows, student.head.weight.device
        files = [Features(file) for file in run.features]
        files += [Features(run.transfer.features)] if run.transfer else []
        # By question key. The parent has those of old questions, so no old task need be read.
        self.question_features = run.parent.held_questions() if run.parent else {}
        for file in files:
            self.question_features |= file.questions
        self.validation = [(task.rows, Features(task.features)) for task in run.validation]
        self._patches = PatchTable(files, len(run.views), self.device)
        self._images = self._patches.places([row.image_key for row in run.rows])
        self._questions = self._table_of(run.rows)
        self._labels = student.columns([row.answer for row in run.rows])
        # The terms of the last batch's loss, by name.
        self.terms: dict[str, Tensor] = {}
        self._taught = None
        if run.teachers:
            self._taught = self._loss_of(
                student, self._labels, run.alpha, run.teachers, run.distill
            )
        self._rehearsed = reader(run.rehearsal[1].logits) if run.rehearsal else None
        self._transfer = self._transfer_batches(student, run.transfer) if run.transfer else None

    def tensor(self, values: Values) -> Tensor:
        return send(torch.tensor(values), self.device)

    def patches(self, image_keys: Sequence[str]) -> Tensor:
        """Of the images as they are, where a batch may have an augmented view."""
        return self._patches.at(self._patches.places(image_keys))

    def questions(self, texts: Sequence[str]) -> list[str]:
        """The texts as a student takes them: with their features, if there is a text encoder."""
        return with_features(texts, self.question_features, self.device)

    def batch(self, positions: Tensor) -> Batch:
        listed, there = positions.tolist(), send(positions, self.device)
        patches = self._patches.in_any_view(self._images[positions])
        return Batch(there, patches, self._questions.some(listed, there), self._labels[there])

    def shuffled(self) -> Iterator[Batch]:
        return map(self.batch, torch.randperm(len(self.rows)).split(self.run.training.batch_size))

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Equation 2. Each teacher is matched over the answers that it knows, and no others."""
        if not self._taught:
            return self.term(TRUE_ANSWERS, self.run.alpha * cross_entropy(logits, batch.labels))
        whole = self._taught(logits, batch.positions)
        # The terms are summed before training, so the teachers' share is found by subtraction.
        own = self.term(TRUE_ANSWERS, self.run.alpha * cross_entropy(logits.detach(), batch.labels))
        self.term("teachers", whole.detach() - own)
        return whole

    def term(self, name: str, value: Term) -> Term:
        """Note a part of the batch's loss, with its weight, for the curves."""
        if isinstance(value, Tensor):
            self.terms[name] = value.detach()
        return value

    def rehearsal_loss(self, student: Student, count: int) -> Tensor | int:
        """Distillation on `count` rows drawn from the method's own, if it has any."""
        if not self.run.rehearsal or self._rehearsed is None:
            return 0
        pairs, targets = self.run.rehearsal
        drawn = torch.randint(len(pairs), (count,)).numpy()
        patches = self.patches([pairs[n].image_key for n in drawn])
        logits = student(patches, self.questions([pairs[n].question for n in drawn]))
        known, cached = student.columns(targets.answers), self.tensor(self._rehearsed[drawn])
        return distillation_loss(logits[:, known], cached, self.run.distill).mean()

    def transfer_loss(self, student: Student) -> Tensor | int:
        """Distillation on a batch that is drawn from the transfer rows, if there are any."""
        if not self._transfer:
            return 0
        frames, questions, loss = self._transfer
        image_keys, frame_of, positions = frames.draw(self.run.training.batch_size)
        there = send(positions, self.device)
        asked = questions.some(positions.tolist(), there)
        patches = self._patches.in_any_view(self._patches.places(image_keys))
        logits = student.by_frame(patches, send(frame_of, self.device), asked)
        return loss(logits, there)

    def _transfer_batches(
        self, student: Student, transfer: Transfer
    ) -> tuple[FrameSampler, QuestionTable, MultiTeacherLoss]:
        count = len(transfer.rows)
        teachers = [(np.full(count, share, np.float32), own) for share, own in transfer.teachers]
        no_labels = torch.zeros(count, dtype=torch.long, device=self.device)
        settings = DistillSettings(temperature=transfer.temperature)
        loss = self._loss_of(student, no_labels, 0.0, teachers, settings)
        return FrameSampler(transfer.rows), self._table_of(transfer.rows), loss

    def _table_of(self, rows: Sequence[Row]) -> QuestionTable:
        return QuestionTable(questions_of(rows, self.question_features, self.device), self.device)

    def _loss_of(
        self,
        student: Student,
        labels: Tensor,
        alpha: float,
        teachers: Sequence[tuple[Values, Targets]],
        settings: DistillSettings,
    ) -> MultiTeacherLoss:
        sent = [
            (self.tensor(weights), student.columns(targets.answers), reader(targets.logits))
            for weights, targets in teachers
        ]
        return MultiTeacherLoss(labels, len(student.answers), alpha, sent, settings)
