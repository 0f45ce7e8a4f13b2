"""DER++ (Buzzega et al., 2020): replay of old rows' true answers, and of their stored logits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from logitbank.pipeline.data.rows import pieces
from logitbank.pipeline.methods.er import ExperienceReplay, ReplayOptions
from logitbank.pipeline.settings import Positive, Share
from logitbank.pipeline.training.method import Method

if TYPE_CHECKING:
    from torch import Tensor

    from logitbank.pipeline.students.base import Student
    from logitbank.pipeline.training.dataset import Batch


class DarkOptions(ReplayOptions):
    logit_weight: Positive = 0.1  # the paper's α
    answer_weight: Share = 0.5  # its β. With 0, this is plain DER


class DarkExperienceReplay(ExperienceReplay):
    name = "der++"
    keeps = "a buffer of old rows: features, question, answer and logits"
    Options = DarkOptions
    candidates = (
        {"logit_weight": 0.1, "answer_weight": 0.5, "rate_factor": 0.5},
        {"logit_weight": 0.1, "answer_weight": 1.0, "rate_factor": 1.0},
        {"logit_weight": 0.5, "answer_weight": 1.0, "rate_factor": 0.5},
        {"logit_weight": 0.02, "answer_weight": 1.0, "rate_factor": 0.5},
    )
    starts_plainly = True
    # Its `finish` changes no answer.
    validation_scores = Method.validation_scores

    def loss(self, student: Student, batch: Batch) -> Tensor:
        """The batch's cross-entropy, and the two terms of replay, each on its own draw of rows."""
        import torch
        from torch.nn.functional import cross_entropy

        if not self._rows:
            return super().loss(student, batch)
        size, term = len(batch.labels), self.dataset.term
        matched, answered = self._draw(size), self._draw(size)
        logits = self._logits_with(student, batch, torch.cat([matched, answered]))
        new, of_matched, of_answered = logits.split([size, len(matched), len(answered)])
        stored = self.state["logits"][matched]
        # The head has grown since, and a row has logits only for the answers that were known then.
        is_known = ~stored.isnan()
        errors = (of_matched[:, : stored.shape[1]] - stored.nan_to_num()).square() * is_known
        mismatch = (errors.sum(1) / is_known.sum(1)).mean()
        replayed = cross_entropy(of_answered, self._labels(student, answered))
        return (
            term("true answers", cross_entropy(new, batch.labels))
            + term("stored logits", self.options.logit_weight * mismatch)
            + term("replayed answers", self.options.answer_weight * replayed)
        )

    def finish(self, student: Student) -> None:
        """Give each new row of the buffer this student's logits. Older rows keep theirs."""
        import torch

        filled = self._refill()
        patches = self.state["patches"]
        logits = student.head.weight.new_full((len(patches), len(student.answers)), torch.nan)
        if (old := self.state.get("logits")) is not None:
            logits[: len(old), : old.shape[1]] = old
        with torch.no_grad():
            for some in pieces(filled, self.dataset.run.training.batch_size):
                slots = torch.tensor(some)
                logits[slots] = student(patches[slots], self._questions(slots))
        self.state["logits"] = logits
