"""LMT-recall: a network that goes on learning, an expert for each task, and one analytic head.

The network may rehearse too. Old questions are asked about the new task's images, with the last
student's cached answers as the targets, and the penalty of online EWC holds its weights.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from operator import attrgetter
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field

from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.methods.online_ewc import OnlineEwc, OnlineOptions
from logitbank.pipeline.methods.rehearsal import common, common_questions, paired
from logitbank.pipeline.settings import Count, Share
from logitbank.pipeline.training.method import Method, pack, unpack

if TYPE_CHECKING:
    from torch import Tensor

    from logitbank.cache.values import Values
    from logitbank.pipeline.methods.recall_heads import Fitted, RecallValidation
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
    inherited: Share = 0.5


class LmtRecall(OnlineEwc):
    name = "lmt-recall"
    keeps = "every past student; a linear head and its features' main directions; common questions"
    Options: ClassVar[type[RecallOptions]] = RecallOptions
    with_pooling = MappingProxyType({"strength": 0, "rehearsal": 0})
    candidates = (
        {"analytic_share": 0.5, "rate_factor": 1},
        {"analytic_share": 0.8, "rate_factor": 1},
        {"analytic_share": 0.2, "rate_factor": 1},
        {"analytic_share": 0.5, "rate_factor": 0.5},
    )
    starts_plainly = True
    _fitted: Fitted | None = None
    _validation: RecallValidation | None = None

    @classmethod
    def rehearsal(
        cls, rows: Sequence[Row], student: Checkpoint, options: RecallOptions
    ) -> list[Row]:
        """Each new image with some of the old tasks' questions, drawn by how common they were."""
        counts = student.state_value("questions") if options.rehearsal else {}
        return paired(rows, counts, options.questions_per_image)

    def start(self, student: Student) -> None:
        """Move the network part of the way back to a new one, as it then learns a task better.

        This is Ash and Adams's "shrink and perturb". The experts keep what it had learnt.
        """
        from logitbank.pipeline.students.factory import student_for

        run, options = self.dataset.run, self.options
        must_remember = options.strength or options.rehearsal or not options.experts
        if run.parent and not must_remember:
            new = student_for(run.student, run.encoder, student.answers)
            for name, weight in new.named_parameters():
                if not name.startswith("encoder_top."):
                    student.get_parameter(name).data.lerp_(weight.data, 1 - options.inherited)

    def loss(self, student: Student, batch: Batch) -> Tensor:
        rehearsed = self.options.rehearsal * self.rehearsal_loss(student, len(batch.labels))
        return super().loss(student, batch) + self.dataset.term("rehearsal", rehearsed)

    def rehearsal_loss(self, student: Student, count: int) -> Tensor | int:
        """Distillation from the last student on `count` old questions, or 0 if there are none."""
        from logitbank.pipeline.training.losses import distillation_loss

        loss: Tensor | int = 0
        for old in self.dataset.rehearsal_batches(count):
            logits = student.logits_for(old)[:, old.columns]
            loss += distillation_loss(logits, old.logits, self.dataset.run.distill).mean()
        return loss

    def finish(self, student: Student) -> None:
        from logitbank.pipeline.methods.recall_heads import keep_directions
        from logitbank.pipeline.students.analytic_head import ANALYTIC

        fitted = self._fit(student)
        if self.options.strength:
            super().finish(student)
        student.add_module(ANALYTIC, fitted.head)
        self.state.update(fitted.state)
        keep_directions(fitted.directions, student, self.dataset, self.state)
        questions = Counter(unpack(self.state["questions"]) if "questions" in self.state else {})
        questions.update(common_questions(self.dataset.rows, self.options.min_images))
        self.state["questions"] = pack(dict(sorted(questions.items())))

    @classmethod
    def answers_from_logits(cls) -> bool:
        return cls.validation_scores is LmtRecall.validation_scores

    def validation_scores(self, student: Student) -> list[Values]:
        return self.scores_from_logits(student, Method.validation_scores(self, student))

    def scores_from_logits(self, student: Student, logits: list[Values]) -> list[Values]:
        from logitbank.pipeline.methods.recall_heads import RecallValidation

        if not self._validation:
            self._validation = RecallValidation(student, self.dataset, self._fit(student).head)
        return self._validation.probabilities(logits)

    def notes(self) -> dict[str, int]:
        rows, kept = self.dataset.rows, set(self._common_answers())
        return {"rows": len(rows), "rare_answer_rows": sum(r.answer not in kept for r in rows)}

    def held_questions(self) -> list[str]:
        return list(unpack(self.state["questions"]))

    def _fit(self, student: Student) -> Fitted:
        """The analytic head, which is fitted once for the curves and for `finish`."""
        from logitbank.pipeline.methods.recall_heads import add_task

        if not self._fitted:
            self._fitted = add_task(student, self.dataset, self._common_answers(), self.state)
        return self._fitted

    def _common_answers(self) -> list[str]:
        return common(self.dataset.rows, attrgetter("answer"), self.options.min_images)
