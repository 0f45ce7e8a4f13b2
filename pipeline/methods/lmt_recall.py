"""LMT-recall: question replay, and an analytic head that forgets nothing.

Old questions are asked about the new task's images, and the last student's cached answers are
rehearsed. Beside the network stands a ridge regression whose statistics add up across tasks.
"""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from logitbank.pipeline.data.rows import Row, by_frame, pieces
from logitbank.pipeline.methods.base import Method
from logitbank.pipeline.settings import Count, MethodOptions, Positive, Share

if TYPE_CHECKING:
    from torch import Tensor

    from logitbank.pipeline.checkpoint import Checkpoint
    from logitbank.pipeline.lesson import Batch
    from logitbank.pipeline.students.base import Student

ROWS_AT_ONCE = 1024


class RecallOptions(MethodOptions):
    min_images: Count = 5
    questions_per_image: Count = 8
    strength: Positive = 0.25
    features: Count = 4096
    ridge: Positive = 0.1
    analytic_share: Share = 0.7


class LmtRecall(Method):
    name = "lmt-recall"
    keeps = "the last student; common questions and their counts; a Gram matrix and answer sums"
    Options = RecallOptions

    @classmethod
    def rehearsal(
        cls, rows: Sequence[Row], parent: Checkpoint, options: RecallOptions
    ) -> list[Row]:
        counts = parent.carried_json("questions")
        return [
            replace(frame[0], question=question, answer="")
            for frame in (by_frame(rows) if counts else ())
            # Drawn for each image by itself, so that new images move no other's pairs.
            for question in random.Random(frame[0].image_key).choices(
                list(counts), list(counts.values()), k=options.questions_per_image
            )
        ]

    def loss(self, student: Student, batch: Batch) -> Tensor:
        rehearsed = self.lesson.rehearsal_loss(student, len(batch.labels))
        return super().loss(student, batch) + self.options.strength * rehearsed

    def finish(self, student: Student) -> None:
        from logitbank.pipeline.carried import pack, unpack
        from logitbank.pipeline.students.analytic import AnalyticHead, RidgeSums

        rows = common_rows(self.lesson.rows, self.options.min_images)
        head = AnalyticHead(self.options.features, len(student.answers)).to(self.lesson.device)
        sums = RidgeSums(head, self.state)
        for some in pieces(rows, ROWS_AT_ONCE):
            patches = self.lesson.patches([row.image_key for row in some])
            features = head.features(patches, [row.question for row in some])
            sums.add(features, student.columns([row.answer for row in some]))
        head.weight.copy_(sums.solve(self.options.ridge))
        head.share.fill_(self.options.analytic_share)
        student.analytic = head

        questions = Counter(unpack(self.state["questions"]) if self.state else {})
        questions.update(row.question for row in rows)
        self.state.update(sums.state(), questions=pack(dict(sorted(questions.items()))))


def common_rows(rows: Sequence[Row], min_images: int) -> list[Row]:
    """The rows whose question and answer each go with enough images to be no one patient's."""
    while True:
        questions = Counter(text for text, _ in {(row.question, row.image_key) for row in rows})
        answers = Counter(text for text, _ in {(row.answer, row.image_key) for row in rows})
        kept = [r for r in rows if min(questions[r.question], answers[r.answer]) >= min_images]
        # Dropping a rare answer's rows can make a question rare in its turn.
        if len(kept) == len(rows):
            return kept
        rows = kept
