"""The students of `lmt-recall` that earlier releases wrote, and how they go on to new tasks.

Such a student has a ridge regression and perhaps an expert for each task, and a small router that
weights them. Its rows may be gone, so it is never fitted again.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count, takewhile
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from logitbank.pipeline.students.analytic_head import (
    ANALYTIC,
    AnalyticHead,
    fourier_features,
    with_known_words,
)
from logitbank.pipeline.students.asked import Asked
from logitbank.pipeline.students.base import FittedHead, Student
from logitbank.pipeline.students.words import BUCKETS

SCALES = (1.4, 0.7, 0.7)
ROUTER_FEATURES = 256
ROUTER_SHARPNESS = 10.0
PARTS = ("columns", "common", "ridge")


def grid_features(patches: Tensor, questions: Sequence[str], size: int) -> Tensor:
    """Their random features, in which the layout is the whole grid, and words have no order."""
    return fourier_features(Asked(patches, questions), patches, size, SCALES, ordered=False)


def routing_features(features: Tensor) -> Tensor:
    some = features[:, :ROUTER_FEATURES]
    return some * math.sqrt(features.shape[1] / some.shape[1])


class TaskHead(nn.Module):
    """One task's analytic head, and its expert if it has one."""

    columns: Tensor  # of the task's answers, among the student's
    common: Tensor  # of those that the analytic head has
    ridge: Tensor  # features × common answers

    def __init__(
        self, columns: Tensor, common: Tensor, ridge: Tensor, expert: Student | None
    ) -> None:
        super().__init__()
        for name, values in zip(PARTS, (columns, common, ridge), strict=True):
            self.register_buffer(name, values)
        self.expert = expert


class TaskHeads(FittedHead):
    """Every task's `TaskHead`, and the router that weights them for each row."""

    router: Tensor  # routing features × tasks
    familiar: Tensor  # whether each word's bucket is in a question of the tasks so far
    share: Tensor  # of the analytic heads

    def __init__(self, tasks: Sequence[TaskHead]) -> None:
        super().__init__()
        self.tasks, self._size = nn.ModuleList(tasks), len(tasks[0].ridge)
        self.register_buffer("router", torch.zeros(min(self._size, ROUTER_FEATURES), len(tasks)))
        self.register_buffer("familiar", torch.zeros(BUCKETS, dtype=torch.bool))
        self.register_buffer("share", torch.zeros(()))

    @classmethod
    def shaped_for(
        cls,
        weights: Mapping[str, Tensor],
        answers: Sequence[str],
        network_for: Callable[[Sequence[str]], Student],
    ) -> Self | None:
        """Task heads of the shapes that these weights need, or None if the weights have none."""
        tasks = []
        prefixes = (f"{ANALYTIC}.tasks.{n}" for n in count())
        for task in takewhile(lambda task: f"{task}.ridge" in weights, prefixes):
            columns, common, ridge = (weights[f"{task}.{part}"] for part in PARTS)
            has_expert = f"{task}.expert.head.weight" in weights
            expert = network_for([answers[n] for n in columns.tolist()]) if has_expert else None
            tasks.append(TaskHead(columns, common, ridge, expert))
        return cls(tasks) if tasks else None

    def mix(self, student: Student, logits: Tensor, asked: Asked) -> Tensor:
        features = grid_features(student.standardised(asked.patches), asked.questions, self._size)
        routes = (ROUTER_SHARPNESS * routing_features(features) @ self.router).softmax(1)
        scores, networks = torch.zeros_like(logits), torch.zeros_like(logits)
        for task, route in zip(self, routes.T[..., None], strict=True):
            scores[:, task.common] += route * (features @ task.ridge)
            if task.expert:
                networks[:, task.columns] += route * task.expert.logits_for(asked).softmax(1)
            else:
                networks += route * logits.softmax(1)
        scores = scores.clamp(min=0)
        scores = scores / scores.sum(1, keepdim=True).clamp(min=1)
        share = with_known_words(self.share, self.familiar, asked.questions)
        return (share * scores + (1 - share) * networks).clamp(min=1e-12).log().log_softmax(1)

    def routing(self, seen: Tensor, questions: Sequence[str]) -> Tensor:
        """The router's input, from standardised patches."""
        return routing_features(grid_features(seen, questions, self._size))

    def __iter__(self) -> Iterator[TaskHead]:
        return (task for task in self.tasks if isinstance(task, TaskHead))


class Handover(AnalyticHead):
    """The analytic head of the later tasks, whose first expert is a whole student with `TaskHeads`.

    That student's router goes on, and says how much of each row's probability is that student's.
    """

    router: Tensor  # routing features × all tasks, that student's first

    def attention(self, student: Student, own: Tensor, asked: Asked) -> None:
        """Not known, as it is not of that student."""

    def settled(self, student: Student, asked: Asked) -> tuple[Tensor, Tensor]:
        settled, left = super().settled(student, asked)
        heads: TaskHeads = getattr(self.experts[0], ANALYTIC)
        routing = heads.routing(student.standardised(asked.patches), asked.questions)
        routes = (ROUTER_SHARPNESS * routing @ self.router).softmax(1)
        later = routes[:, len(heads.tasks) :].sum(1, keepdim=True)
        chances = self.experts[0](asked.patches, asked.questions).exp()
        chances = pad(chances, (0, settled.shape[1] - chances.shape[1]))
        return later * settled + (1 - later) * chances, later[..., None] * left


def by_task(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A checkpoint's weights, with each task's analytic head under a separate name.

    Release 0.1.0 kept them as one array of tasks × features × all answers.
    """
    migrated = dict(weights)
    for n, ridge in enumerate(migrated.pop(f"{ANALYTIC}.heads", ())):
        (used,) = ridge.any(0).nonzero(as_tuple=True)
        parts = zip(PARTS, (used, used, ridge[:, used]), strict=True)
        migrated |= {f"{ANALYTIC}.tasks.{n}.{part}": values for part, values in parts}
    return migrated
