"""The student seam."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.students.analytic import AnalyticHeads


class Student(nn.Module):
    """A subclass gives `represent`. The head, and the names of its rows, are kept here."""

    def __init__(self, width: int, answers: Sequence[str]) -> None:
        super().__init__()
        self.answers = list(answers)
        self.head = nn.Linear(width, len(answers))
        self.analytic: AnalyticHeads | None = None

    def represent(self, patches: Tensor, questions: Sequence[str]) -> Tensor:
        """Rows × width, from rows × patches × features."""
        raise NotImplementedError

    def forward(self, patches: Tensor, questions: Sequence[str]) -> Tensor:
        logits = self.head(self.represent(patches, questions))
        return self.analytic.mix(logits, patches, questions) if self.analytic else logits

    def grow(self, answers: Sequence[str]) -> None:
        """Append a head row for each new answer. Make the optimiser afterwards."""
        # Analytic heads do not train with the rest: their method puts them back at the end.
        old, self.analytic = self.head, None
        self.answers += [answer for answer in answers if answer not in self.answers]
        self.head = nn.Linear(old.in_features, len(self.answers)).to(old.weight.device)
        with torch.no_grad():
            self.head.weight[: old.out_features] = old.weight
            self.head.bias[: old.out_features] = old.bias

    def columns(self, answers: Sequence[str]) -> Tensor:
        column = {answer: n for n, answer in enumerate(self.answers)}
        return send([column[answer] for answer in answers], self.head.weight.device)
