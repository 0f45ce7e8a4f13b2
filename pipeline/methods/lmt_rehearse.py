"""LMT-rehearse: LMT++, with each past student also asked its own task's questions.

LMT++ asks past students only the new task's questions, of which they know nothing. Here each is
asked its own, about the new images as restyled to the prototypes of its task.
"""

from __future__ import annotations

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field

from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.methods.ablations import NoLlm, UniformLlm
from logitbank.pipeline.methods.lmt_plus_plus import LmtOptions, LmtPlusPlus
from logitbank.pipeline.methods.rehearsal import common, paired
from logitbank.pipeline.settings import Count, Positive, TrainSettings
from logitbank.pipeline.students.prototypes import (
    MEANS,
    PROTOTYPES,
    SPREAD,
    assigned_prototypes,
    images_of,
    means_and_spread,
    prototype_rows,
    rounded,
    varied,
)
from logitbank.pipeline.training.method import Method, pack, unpack

if TYPE_CHECKING:
    from torch import Tensor

    from logitbank.cache.values import Values
    from logitbank.pipeline.students.base import Student
    from logitbank.pipeline.students.checkpoint import Checkpoint
    from logitbank.pipeline.training.dataset import Batch

log = logging.getLogger(__name__)


class RehearseOptions(LmtOptions):
    rate_factor: Positive = 1.0
    # The weight of each past student's KD on its own questions, while there is only one.
    rehearsal: Positive = 1.0
    questions_per_image: Count = 8
    # A prototype of one image would be that image's features.
    min_images: Annotated[int, Field(ge=2)] = 5


class LmtRehearse(LmtPlusPlus):
    name = varies = "lmt-rehearse"
    keeps = "every past student; answer counts; each task's prototypes and common questions"
    Options: ClassVar[type[RehearseOptions]] = RehearseOptions
    controls = ("rehearse-uniform", "rehearse-no-llm")
    candidates = (
        {"rehearsal": 1.0, "distill": {"alpha": 0.8}},
        {"rehearsal": 1.0, "distill": {"alpha": 0.95}},
        {"rehearsal": 0.3, "distill": {"alpha": 0.8}},
        {"rehearsal": 2.0, "distill": {"alpha": 0.95}},
    )
    restyles = True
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
        """Each new image with questions that were asked about its prototype's images.

        The rare ones among those were not kept, so the new task's questions take their share.
        """
        prototypes, frames = student.state_value(PROTOTYPES), defaultdict(list)
        assigned = assigned_prototypes(rows, [prototype["images"] for prototype in prototypes])
        for row in rows if prototypes else ():
            frames[assigned[row.image_key]].append(row)
        new, pairs = Counter(row.question for row in rows if row.answer), []
        for number, some in frames.items():
            counts = defaultdict(float, prototypes[number]["questions"])
            rare = prototypes[number]["rare"] / new.total()
            for question, count in new.items() if rare else ():
                counts[question] += rare * count
            pairs += paired(some, counts, options.questions_per_image)
        return pairs

    def loss(self, student: Student, batch: Batch) -> Tensor:
        if not self.dataset.run.rehearsals:
            return super().loss(student, batch)
        import torch

        from logitbank.pipeline.training.losses import distillation_loss

        # The past students share one batch, so that its cost does not grow with their number.
        count = math.ceil(len(batch.labels) / len(self.dataset.run.rehearsals))
        olds = list(self.dataset.rehearsal_batches(count))
        new, *parts = self.dataset.logits(student, batch, *olds)
        rehearsed = new.new_zeros(())
        for old, logits in zip(olds, parts, strict=True):
            # An answer that the past student never met is wrong for its questions.
            taught = torch.full_like(logits, -torch.inf).index_copy(1, old.columns, old.logits)
            rehearsed += distillation_loss(logits, taught, self.dataset.run.distill).mean()
        # With their full weight each, many past students would keep the new task from being learnt.
        weight = self.options.rehearsal / math.sqrt(len(olds))
        return self.loss_of_logits(new, batch) + self.dataset.term("rehearsal", weight * rehearsed)

    def finish(self, student: Student) -> None:
        """Keep this task's prototypes. Those of earlier tasks stay with their own students."""
        import torch

        dataset, least = self.dataset, self.options.min_images

        def read(image_keys: Sequence[str]) -> Values:
            return dataset.patches(image_keys).cpu().numpy()

        kept = set(common(dataset.rows, attrgetter("question"), least))
        parts, records = varied(prototype_rows(dataset.rows, least), read), []
        for rows in parts:
            counts = Counter(sorted(row.question for row in rows if row.question in kept))
            rare = len(rows) - counts.total()
            records.append({"images": len(images_of(rows)), "questions": counts, "rare": rare})
        for name in (MEANS, SPREAD):
            self.state.pop(name, None)
        self.state[PROTOTYPES] = pack(records)
        if parts:
            found = rounded(*means_and_spread([*map(images_of, parts)], read))
            self.state[MEANS], self.state[SPREAD] = map(torch.from_numpy, found)
        covered, total = sum(len(images_of(rows)) for rows in parts), len(images_of(dataset.rows))
        if 2 * covered < total:
            log.warning(
                "Warning: %s keeps prototypes for only %d of the %d training images of step %d, "
                "so it may forget that task. A prototype needs %d images that are not all alike.",
                *(self.name, covered, total, dataset.run.step, least),
            )

    def held_questions(self) -> list[str]:
        return [text for record in unpack(self.state[PROTOTYPES]) for text in record["questions"]]


class RehearseUniform(LmtRehearse, UniformLlm):
    """A control: the same weights, with flat logits in the frozen teacher's place."""

    name = "rehearse-uniform"


class RehearseNoLlm(LmtRehearse, NoLlm):
    """A control, and the way to do without a frozen teacher."""

    name = "rehearse-no-llm"
    keeps = "every past student; each task's prototypes and common questions"
