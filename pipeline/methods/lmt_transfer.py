"""LMT-transfer: `lmt-recall`, taught by cached teachers on rows that have no true answer."""

from __future__ import annotations

from copy import deepcopy
from typing import TYPE_CHECKING, ClassVar

from logitbank.pipeline.methods.lmt_recall import LmtRecall, RecallOptions
from logitbank.pipeline.settings import Count, Positive, Share, TrainSettings
from logitbank.pipeline.training.method import TransferSource

if TYPE_CHECKING:
    from torch import Tensor

    from logitbank.cache.values import Values
    from logitbank.pipeline.students.base import Student
    from logitbank.pipeline.training.dataset import Batch

SECOND_HEAD = "transfer_head"


class TransferOptions(RecallOptions):
    analytic_share: Share = 0.2
    # The weight of the transfer rows' loss, where the true answers' has 1.
    transfer: Positive = 2.0
    temperature: Positive = 2.0
    # Multiplies the epochs, as there are many more transfer rows than training rows.
    epoch_factor: Count = 2
    # The transfer rows train a second output layer, as in DeiT. The two are averaged at the end.
    second_head: bool = True


class LmtTransfer(LmtRecall):
    name = varies = "lmt-transfer"
    Options: ClassVar[type[TransferOptions]] = TransferOptions
    controls = ("lmt-self", "no-transfer")
    transfer_source: ClassVar[TransferSource] = "teachers"

    @classmethod
    def training(cls, settings: TrainSettings, options: TransferOptions) -> TrainSettings:
        return settings.model_copy(update={"epochs": settings.epochs * options.epoch_factor})

    def start(self, student: Student) -> None:
        super().start(student)
        if self.options.second_head and self.dataset.run.transfer:
            student.add_module(SECOND_HEAD, deepcopy(student.head))

    def loss(self, student: Student, batch: Batch) -> Tensor:
        _swap_heads(student)
        taught = self.options.transfer * self.dataset.transfer_loss(student)
        _swap_heads(student)
        return super().loss(student, batch) + self.dataset.term("transfer rows", taught)

    def finish(self, student: Student) -> None:
        super().finish(_merge_heads(student))

    def validation_scores(self, student: Student) -> list[Values]:
        has_two = hasattr(student, SECOND_HEAD)
        return super().validation_scores(_merge_heads(deepcopy(student)) if has_two else student)


def _merge_heads(student: Student) -> Student:
    """The same student, with the mean of its two heads as its only one."""
    if second := getattr(student, SECOND_HEAD, None):
        delattr(student, SECOND_HEAD)
        for first, other in zip(student.head.parameters(), second.parameters(), strict=True):
            first.data.lerp_(other.data, 0.5)
    return student


def _swap_heads(student: Student) -> None:
    """Exchange the student's two heads, so that its usual forward pass reaches the other."""
    if second := getattr(student, SECOND_HEAD, None):
        setattr(student, SECOND_HEAD, student.head)
        student.head = second


class LmtSelf(LmtTransfer):
    """A control: the same rows and loss, with the student as its own teacher."""

    name = "lmt-self"
    transfer_source = "student"


class NoTransfer(LmtTransfer):
    """A control: the same options and epochs, without transfer rows."""

    name = "no-transfer"
    transfer_source = None
