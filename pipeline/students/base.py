"""`Student`, the base class of every student, and `FittedHead`, which a method may add to one."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from logitbank.pipeline import settings
from logitbank.pipeline.data.rows import Row, as_stored
from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.students.asked import Asked

# How many frames go through a top at once, as its work on all of them may not fit in memory.
ADAPTED_AT_ONCE = 32


class FittedHead(nn.Module):
    """A layer that a method fits after the last epoch, and sets on the student as an attribute."""

    def mix(self, student: "Student", logits: Tensor, asked: Asked) -> Tensor:
        """The student's final logits, from the `logits` of its network."""
        raise NotImplementedError

    def attention(self, student: "Student", own: Tensor, asked: Asked) -> Tensor | None:
        """Where the whole student looked, from its network's `own` attention, if that is known."""
        return None


class Student(nn.Module):
    """A network and its head, the output layer with a row for each answer.

    A subclass gives `represent`, and is made as `Kind(settings, patches, features, answers,
    question_width)`. An image is `patches` × `features` numbers, and `question_width` is 0 without
    a text encoder.
    """

    # For a student of the user's own: its `student.kind`, and the rest of that section.
    kind: ClassVar[str]
    Settings: ClassVar[type[settings.Settings]] = settings.Settings
    # Whether all its weights are in Linear, LayerNorm and embedding layers, each called once with
    # the rows first. Faster products and Fisher values rely on it, so it is not inherited.
    has_plain_layers: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.has_plain_layers = vars(cls).get("has_plain_layers", False)

    def __init__(self, width: int, answers: Sequence[str]) -> None:
        super().__init__()
        self.answers = list(answers)
        self.head = nn.Linear(width, len(answers))
        # With `features.tuned_blocks`, a `Top` takes its place.
        self.encoder_top: nn.Module = nn.Identity()

    def represent(self, patches: Tensor, questions: Sequence[str]) -> Tensor:
        """The head's input, as rows × width. `patches` are rows × patches × features."""
        raise NotImplementedError

    def represent_frames(self, asked: Asked) -> tuple[Tensor, Tensor | None]:
        """The head's input from cached features, and any attention as rows × heads × patches."""
        patches = asked.of_rows(self.encoder_top(asked.frame_patches))
        return self.represent(patches, asked.questions), None

    def adapt_to(self, patches: Tensor) -> None:
        """Called before any training, with the features of some of the first task's images."""

    @torch.no_grad()
    def adapt_to_frames(self, patches: Tensor) -> None:
        """`adapt_to`, from cached features."""
        parts = patches.split(ADAPTED_AT_ONCE)
        self.adapt_to(torch.cat([self.encoder_top(some) for some in parts]))

    def adapt_to_rows(self, rows: Sequence[Row]) -> None:
        """Called before each step's training, with that step's training rows."""

    def standardised(self, patches: Tensor) -> Tensor:
        """The features, scaled by any statistics that `adapt_to` took."""
        return patches

    def forward(self, patches: Tensor, questions: Sequence[str]) -> Tensor:
        return self.logits_for(Asked(patches, questions))

    def logits_for(self, asked: Asked) -> Tensor:
        logits = self.head(self.represent_frames(asked)[0])
        for fitted in self._fitted_heads().values():
            logits = fitted.mix(self, logits, asked)
        return logits

    def attention_for(self, asked: Asked) -> Tensor | None:
        """Where it looks for each answer, as rows × patches, or None if it cannot say."""
        by_head = self.represent_frames(asked)[1]
        attention = None if by_head is None else by_head.mean(1)
        for fitted in self._fitted_heads().values():
            attention = None if attention is None else fitted.attention(self, attention, asked)
        return attention

    def grow(self, answers: Sequence[str]) -> None:
        """Append a head row for each new answer. Make the optimiser afterwards."""
        # Fitted heads do not train with the rest: their method puts them back at the end.
        for name in self._fitted_heads():
            delattr(self, name)
        old = self.head
        self.answers += [a for a in as_stored(answers, self.answers) if a not in self.answers]
        self.head = nn.Linear(old.in_features, len(self.answers)).to(old.weight.device)
        with torch.no_grad():
            self.head.weight[: old.out_features] = old.weight
            self.head.bias[: old.out_features] = old.bias

    def columns(self, answers: Sequence[str]) -> Tensor:
        """Each answer's column in the logits."""
        column = {answer: n for n, answer in enumerate(self.answers)}
        if not all(answer in column for answer in answers):
            answers = as_stored(answers, self.answers)
        return send([column[answer] for answer in answers], self.head.weight.device)

    def _fitted_heads(self) -> dict[str, FittedHead]:
        return {name: part for name, part in self.named_children() if isinstance(part, FittedHead)}
