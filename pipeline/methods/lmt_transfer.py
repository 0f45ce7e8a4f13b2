"""LMT-transfer: `lmt-recall`, taught by cached teachers on rows that have no true answer."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from logitbank.pipeline.methods.lmt_recall import LmtRecall, RecallOptions
from logitbank.pipeline.settings import Count, Positive, Share, TrainSettings
from logitbank.pipeline.training.method import TransferSource

if TYPE_CHECKING:
    from torch import Tensor

    from logitbank.pipeline.students.base import Student
    from logitbank.pipeline.training.dataset import Batch


class TransferOptions(RecallOptions):
    analytic_share: Share = 0.2
    # The weight of the transfer rows' loss, where the true answers' has 1.
    transfer: Positive = 2.0
    temperature: Positive = 2.0
    # Multiplies the epochs, as there are many more transfer rows than training rows.
    epoch_factor: Count = 2


class LmtTransfer(LmtRecall):
    name = varies = "lmt-transfer"
    Options: ClassVar[type[TransferOptions]] = TransferOptions
    controls = ("lmt-self", "lmt-recall")
    transfer_source: ClassVar[TransferSource] = "teachers"

    @classmethod
    def training(cls, settings: TrainSettings, options: TransferOptions) -> TrainSettings:
        return settings.model_copy(update={"epochs": settings.epochs * options.epoch_factor})

    def loss(self, student: Student, batch: Batch) -> Tensor:
        taught = self.dataset.transfer_loss(student)
        return super().loss(student, batch) + self.options.transfer * taught
