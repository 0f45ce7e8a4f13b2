"""LMT-rehearse: LMT++, with each past student also asked its own task's questions.

LMT++ asks past students only the new task's questions, of which they know nothing.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.methods.ablations import NoLlm, UniformLlm
from logitbank.pipeline.methods.lmt_plus_plus import LmtOptions, LmtPlusPlus
from logitbank.pipeline.methods.rehearsal import common_questions, paired
from logitbank.pipeline.settings import Count, Positive, TrainSettings
from logitbank.pipeline.training.method import Method, pack, unpack

if TYPE_CHECKING:
    from torch import Tensor

    from logitbank.pipeline.students.base import Student
    from logitbank.pipeline.students.checkpoint import Checkpoint
    from logitbank.pipeline.training.dataset import Batch


class RehearseOptions(LmtOptions):
    rate_factor: Positive = 1.0
    # The weight of each past student's KD on its own questions.
    rehearsal: Positive = 1.0
    questions_per_image: Count = 8
    min_images: Count = 5


class LmtRehearse(LmtPlusPlus):
    name = varies = "lmt-rehearse"
    keeps = "every past student; answer counts; common questions"
    Options: ClassVar[type[RehearseOptions]] = RehearseOptions
    controls = ("rehearse-uniform", "rehearse-no-llm")
    starts_plainly = True
    # Its `finish` changes no answer.
    validation_scores = Method.validation_scores

    @classmethod
    def passes(cls, settings: TrainSettings, options: RehearseOptions) -> int:
        return 2 * settings.epochs

    @classmethod
    def rehearsal_steps(cls, step: int) -> Sequence[int]:
        return range(1, step)

    @classmethod
    def rehearsal(
        cls, rows: Sequence[Row], student: Checkpoint, options: RehearseOptions
    ) -> list[Row]:
        """Each new image with some of that student's questions, drawn by how common they were.

        Its rare questions were not kept, so the new task's questions take their share.
        """
        task = student.state_value("tasks")[-1]
        counts = Counter(task["questions"])
        rare = task["rows"] - counts.total()
        for row in rows if rare else ():
            counts[row.question] += rare / len(rows)
        return paired(rows, counts, options.questions_per_image)

    def loss(self, student: Student, batch: Batch) -> Tensor:
        if not self.dataset.run.rehearsals:
            return super().loss(student, batch)
        import torch

        from logitbank.pipeline.training.losses import distillation_loss

        # The past students share one batch, so that its cost does not grow with their number.
        count = math.ceil(len(batch.labels) / len(self.dataset.run.rehearsals))
        olds = list(self.dataset.rehearsal_batches(count))
        patches = torch.cat([batch.patches, *(old.patches for old in olds)])
        questions = [question for some in (batch, *olds) for question in some.questions]
        new, *parts = student(patches, questions).split([len(batch.labels), *len(olds) * [count]])
        rehearsed = 0
        for old, logits in zip(olds, parts, strict=True):
            # An answer that the past student never met is wrong for its questions.
            taught = torch.full_like(logits, -torch.inf).index_copy(1, old.columns, old.logits)
            rehearsed += distillation_loss(logits, taught, self.dataset.run.distill).mean()
        term = self.dataset.term("rehearsal", self.options.rehearsal * rehearsed)
        return self.loss_of_logits(new, batch) + term

    def finish(self, student: Student) -> None:
        rows = self.dataset.rows
        task = {"rows": len(rows), "questions": common_questions(rows, self.options.min_images)}
        tasks = unpack(self.state["tasks"]) if self.state else []
        self.state["tasks"] = pack([*tasks, task])

    def held_questions(self) -> list[str]:
        return [text for task in unpack(self.state["tasks"]) for text in task["questions"]]


class RehearseUniform(LmtRehearse, UniformLlm):
    """A control: the same weights, with flat logits in the frozen teacher's place."""

    name = "rehearse-uniform"


class RehearseNoLlm(LmtRehearse, NoLlm):
    """A control, and the way to do without a frozen teacher."""

    name = "rehearse-no-llm"
    keeps = "every past student; common questions"
