"""LMT-recall: a network that rehearses old questions, beside analytic heads that cannot forget.

Old questions are asked about the new task's images, and the last student's cached answers are
the targets. The penalty of online EWC holds the network's weights as well.
"""

from __future__ import annotations

import logging
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from logitbank.pipeline.data.rows import Row, by_frame
from logitbank.pipeline.methods.online_ewc import OnlineEwc, OnlineOptions
from logitbank.pipeline.settings import Count, Share

if TYPE_CHECKING:
    from torch import Tensor

    from logitbank.pipeline.students.base import Student
    from logitbank.pipeline.students.checkpoint import Checkpoint
    from logitbank.pipeline.training.dataset import Batch

log = logging.getLogger(__name__)


class RecallOptions(OnlineOptions):
    min_images: Count = 5
    questions_per_image: Count = 8
    rehearsal: Annotated[float, Field(ge=0)] = 0.3
    features: Count = 8192
    ridge: Annotated[float, Field(ge=1e-3)] = 0.05
    analytic_share: Share = 0.5


class LmtRecall(OnlineEwc):
    name = "lmt-recall"
    keeps = "as online-ewc; common questions; a linear head for each task, and sums to route by"
    Options = RecallOptions
    starts_plainly = True

    @classmethod
    def rehearsal(
        cls, rows: Sequence[Row], parent: Checkpoint, options: RecallOptions
    ) -> list[Row]:
        counts = parent.state_value("questions")
        return [
            replace(frame[0], question=question, answer="")
            for frame in (by_frame(rows) if counts else ())
            # Drawn for each image by itself, so that new images move no other's pairs.
            for question in random.Random(frame[0].image_key).choices(
                list(counts), list(counts.values()), k=options.questions_per_image
            )
        ]

    def loss(self, student: Student, batch: Batch) -> Tensor:
        rehearsed = self.dataset.rehearsal_loss(student, len(batch.labels))
        return super().loss(student, batch) + self.options.rehearsal * rehearsed

    def finish(self, student: Student) -> None:
        from logitbank.pipeline.training.analytic_heads import add_head
        from logitbank.pipeline.training.method_state import pack, unpack

        super().finish(student)
        rows = common_rows(self.dataset.rows, self.options.min_images)
        if rare := len(self.dataset.rows) - len(rows):
            log.info("%s keeps nothing of %d rows with a rare question or answer", self.name, rare)
        add_head(student, self.dataset, rows, self.state)
        questions = Counter(unpack(self.state["questions"]) if "questions" in self.state else {})
        questions.update(row.question for row in rows)
        self.state["questions"] = pack(dict(sorted(questions.items())))

    def held_questions(self) -> list[str]:
        from logitbank.pipeline.training.method_state import unpack

        return list(unpack(self.state["questions"]))


def common_rows(rows: Sequence[Row], min_images: int) -> list[Row]:
    """The rows whose question and answer each go with enough images to single out none."""
    while True:
        questions = Counter(text for text, _ in {(row.question, row.image_key) for row in rows})
        answers = Counter(text for text, _ in {(row.answer, row.image_key) for row in rows})
        kept = [r for r in rows if min(questions[r.question], answers[r.answer]) >= min_images]
        # Dropping a rare answer's rows can make a question rare in its turn.
        if len(kept) == len(rows):
            return kept
        rows = kept
