"""The losses that methods share: equations 1 and 2 of LMT++, and distillation on transfer rows."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from logitbank.cache.matrix import Reader, reader
from logitbank.cache.values import row_blocks
from logitbank.pipeline.data.rows import Row, by_frame
from logitbank.pipeline.runtime.device import fits, send
from logitbank.pipeline.settings import DistillSettings
from logitbank.pipeline.students.asked import Asked
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.words import QuestionTable
from logitbank.pipeline.training.transfer import Transfer

# The most memory that a CPU spends on holding summed targets.
HELD_BYTES = 2**25
QUESTIONS_A_FRAME = 4
# A teacher's weight for each row, the student's columns that it knows, and its logits.
WeightedTeacher = tuple[Tensor, Tensor, Reader]


def distillation_loss(student: Tensor, teacher: Tensor, settings: DistillSettings) -> Tensor:
    """Each row's soft cross-entropy. The factor δ² keeps the gradient's size as δ moves."""
    delta = settings.temperature
    loss = cross_entropy(student / delta, (teacher / delta).softmax(dim=1), reduction="none")
    return loss * delta**2 if settings.scale_by_temperature else loss


class MultiTeacherLoss:
    """Equation 2, at one cost however many teachers there are.

    A cross-entropy is a log-sum-exp of the student's logits, less their mean under the target.
    So the targets of all terms are added up, and the log-sum-exps are taken together. Targets
    that are too many to hold are added up for each batch, to the same bytes.
    """

    def __init__(
        self,
        labels: Tensor,
        answers: int,
        alpha: float,
        teachers: Sequence[WeightedTeacher],
        settings: DistillSettings,
    ) -> None:
        self._labels, self._alpha, self._teachers = labels, alpha, teachers
        self._delta = delta = settings.temperature
        self._factor = delta**2 if settings.scale_by_temperature else 1
        self._unknown = torch.zeros(1 + len(teachers), answers, device=labels.device)
        self._unknown[1:] = -torch.inf
        self._scales = self._unknown.new_tensor([[1], *len(teachers) * [[1 / delta]]])
        weights = [self._unknown.new_full(labels.shape, alpha)]
        for n, (weight, columns, _) in enumerate(teachers, 1):
            self._unknown[n, slice(None) if settings.all_answers else columns] = 0
            weights.append(self._factor * weight)
        self._weights, self._held = torch.stack(weights, 1), None
        size = 4 * len(labels) * answers
        if size <= HELD_BYTES or (labels.device.type != "cpu" and fits(2 * size, labels.device)):
            every = torch.arange(len(labels), device=labels.device)
            parts = [self._targets(every[some]) for some in row_blocks(len(labels), answers)]
            self._held, self._teachers = torch.cat(parts), ()

    def __call__(self, logits: Tensor, rows: Tensor) -> Tensor:
        targets = self._targets(rows) if self._held is None else self._held[rows]
        totals = torch.addcmul(self._unknown, logits[:, None], self._scales).logsumexp(2)
        return ((self._weights[rows] * totals).sum(1) - (targets * logits).sum(1)).mean()

    def __deepcopy__(self, _: object) -> Self:
        """A method's copy shares it, as it never changes and may hold open files."""
        return self

    def _targets(self, rows: Tensor) -> Tensor:
        targets = self._unknown.new_zeros(len(rows), self._unknown.shape[1])
        targets.scatter_(1, self._labels[rows, None], self._alpha)
        for weight, columns, logits in self._teachers:
            chances = (send(logits[rows.cpu().numpy()], rows.device) / self._delta).softmax(1)
            targets[:, columns] += self._factor / self._delta * weight[rows, None] * chances
        return targets


class FrameSampler:
    """Draws several rows of each of a few frames, so that a student sees each frame only once."""

    def __init__(self, rows: Sequence[Row]) -> None:
        """The rows of each frame must stand together."""
        frames = by_frame(rows)
        self._image_keys = [frame[0].image_key for frame in frames]
        self._counts = torch.tensor([len(frame) for frame in frames])
        self._starts = self._counts.cumsum(0) - self._counts

    def draw(self, batch_size: int) -> tuple[list[str], Tensor, Tensor]:
        """The image keys of `batch_size` / 2 frames, and each drawn row's frame and position."""
        frames = torch.randint(len(self._counts), (max(1, batch_size // 2),))
        frame_of = torch.arange(len(frames)).repeat_interleave(QUESTIONS_A_FRAME)
        offsets = torch.randint(2**31, frame_of.shape) % self._counts[frames][frame_of]
        positions = self._starts[frames][frame_of] + offsets
        return [self._image_keys[n] for n in frames.tolist()], frame_of, positions


class TransferLoss:
    """Distillation from the teachers of the transfer rows, on a batch that it draws from them."""

    def __init__(
        self, transfer: Transfer, questions: QuestionTable, student: Student, batch_size: int
    ) -> None:
        self._frames, self._questions = FrameSampler(transfer.rows), questions
        self._batch_size, self._device = batch_size, student.head.weight.device
        no_labels = torch.zeros(len(transfer.rows), dtype=torch.long, device=self._device)
        teachers = [
            (
                torch.full(no_labels.shape, share, dtype=torch.float32, device=self._device),
                student.columns(targets.answers),
                reader(targets.logits),
            )
            for share, targets in transfer.teachers
        ]
        settings = DistillSettings(temperature=transfer.temperature)
        self._loss = MultiTeacherLoss(no_labels, len(student.answers), 0.0, teachers, settings)

    def __call__(self, student: Student, patches_of: Callable[[Sequence[str]], Tensor]) -> Tensor:
        """`patches_of` gives the features of the images with these keys."""
        image_keys, frame_of, positions = self._frames.draw(self._batch_size)
        there = send(positions, self._device)
        questions = self._questions.some(positions.tolist(), there)
        asked = Asked(patches_of(image_keys), questions, send(frame_of, self._device))
        return self._loss(student.logits_for(asked), there)
