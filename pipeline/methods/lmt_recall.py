"""LMT-recall: a network that goes on learning, beside an analytic head and an expert for each task.

The network may rehearse too. Old questions are asked about the new task's images, with the last
student's cached answers as the targets, and the penalty of online EWC holds its weights.
"""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field

from logitbank.pipeline.data.rows import Row, by_frame
from logitbank.pipeline.methods.online_ewc import OnlineEwc, OnlineOptions
from logitbank.pipeline.settings import Count, Share
from logitbank.pipeline.training.method import pack, unpack

if TYPE_CHECKING:
    from torch import Tensor

    from logitbank.cache.values import Values
    from logitbank.pipeline.methods.recall_heads import RecallValidation
    from logitbank.pipeline.students.base import Student
    from logitbank.pipeline.students.checkpoint import Checkpoint
    from logitbank.pipeline.training.dataset import Batch

Weight = Annotated[float, Field(ge=0)]


class RecallOptions(OnlineOptions):
    strength: Weight = 300.0
    min_images: Count = 5
    questions_per_image: Count = 8
    rehearsal: Weight = 0.3
    features: Count = 8192
    ridge: Annotated[float, Field(ge=1e-3)] = 0.05
    analytic_share: Share = 0.5
    experts: bool = True


class LmtRecall(OnlineEwc):
    name = "lmt-recall"
    keeps = "for each task, a small network and a linear head; sums to route by; common questions"
    Options: ClassVar[type[RecallOptions]] = RecallOptions
    with_pooling = MappingProxyType({"strength": 0, "rehearsal": 0})
    starts_plainly = True
    _validation: RecallValidation | None = None

    @classmethod
    def rehearsal(
        cls, rows: Sequence[Row], student: Checkpoint, options: RecallOptions
    ) -> list[Row]:
        """Each new image with some of the old tasks' questions, drawn by how common they were."""
        counts = student.state_value("questions") if options.rehearsal else {}
        return [
            replace(frame[0], question=question, answer="")
            for frame in (by_frame(rows) if counts else ())
            # Drawn for each image by itself, so that new images move no other's pairs.
            for question in random.Random(frame[0].image_key).choices(
                list(counts), list(counts.values()), k=options.questions_per_image
            )
        ]

    def loss(self, student: Student, batch: Batch) -> Tensor:
        rehearsed = self.options.rehearsal * self.rehearsal_loss(student, len(batch.labels))
        return super().loss(student, batch) + self.dataset.term("rehearsal", rehearsed)

    def rehearsal_loss(self, student: Student, count: int) -> Tensor | int:
        """Distillation from the last student on `count` old questions, or 0 if there are none."""
        from logitbank.pipeline.training.losses import distillation_loss

        loss: Tensor | int = 0
        for old in self.dataset.rehearsal_batches(count):
            logits = student(old.patches, old.questions)[:, old.columns]
            loss += distillation_loss(logits, old.logits, self.dataset.run.distill).mean()
        return loss

    def finish(self, student: Student) -> None:
        from logitbank.pipeline.methods.recall_heads import add_task

        if self.options.strength:
            super().finish(student)
        rows, least = self.dataset.rows, self.options.min_images
        add_task(student, self.dataset, common(rows, attrgetter("answer"), least), self.state)
        kept = set(common(rows, attrgetter("question"), least))
        questions = Counter(unpack(self.state["questions"]) if "questions" in self.state else {})
        questions.update(row.question for row in rows if row.question in kept)
        self.state["questions"] = pack(dict(sorted(questions.items())))

    def validation_scores(self, student: Student) -> list[Values]:
        from logitbank.pipeline.methods.recall_heads import RecallValidation

        if not self._validation:
            answers = common(self.dataset.rows, attrgetter("answer"), self.options.min_images)
            self._validation = RecallValidation(student, self.dataset, answers, self.state)
        return self._validation.probabilities(student)

    def notes(self) -> dict[str, int]:
        rows = self.dataset.rows
        kept = set(common(rows, attrgetter("answer"), self.options.min_images))
        return {"rows": len(rows), "rare_answer_rows": sum(r.answer not in kept for r in rows)}

    def held_questions(self) -> list[str]:
        return list(unpack(self.state["questions"]))


def common(rows: Sequence[Row], text_of: Callable[[Row], str], min_images: int) -> list[str]:
    """The questions, or the answers, that go with enough images to single out none."""
    images = Counter(text for text, _ in {(text_of(row), row.image_key) for row in rows})
    return sorted(text for text, count in images.items() if count >= min_images)
