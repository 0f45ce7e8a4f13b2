"""What a student keeps of each task: an analytic head and an expert, which never change.

An analytic head is a ridge regression on random features, and an expert is the network as the task
left it. Both cover only that task's answers. A router tells which task a row is like.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count, takewhile
from typing import Self

import torch
from torch import Tensor, nn

from logitbank.pipeline.students.base import FittedHead, Student
from logitbank.pipeline.students.random_features import (
    ROUTER_FEATURES,
    random_features,
    routing_features,
)
from logitbank.pipeline.students.words import BUCKETS, hashed_words

ROUTER_SHARPNESS = 10.0
# The student's attribute that holds them, and so the start of their names in a checkpoint.
NAME = "analytic"
PARTS = ("columns", "common", "ridge")


class TaskHead(nn.Module):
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
    """The first `unordered` tasks are from releases whose features ignored the words' order.

    Their rows may be gone, so `router` goes on in those features, and gives them their weights.
    `ordered_router` shares the rest among the later tasks, which in a new project are all of them.
    """

    router: Tensor  # routing features × all tasks
    ordered_router: Tensor  # routing features × the later tasks
    familiar: Tensor  # whether each word's bucket is in a question that a head was fitted on
    share: Tensor  # of the analytic heads

    def __init__(self, tasks: Sequence[TaskHead], unordered: int) -> None:
        super().__init__()
        self.tasks, self._size = nn.ModuleList(tasks), len(tasks[0].ridge)
        self.unordered, width = unordered, min(self._size, ROUTER_FEATURES)
        self.register_buffer("router", torch.zeros(width, len(tasks)), persistent=unordered > 0)
        later = torch.zeros(width, len(tasks) - unordered)
        self.register_buffer("ordered_router", later, persistent=unordered < len(tasks))
        self.register_buffer("familiar", torch.zeros(BUCKETS, dtype=torch.bool))
        self.register_buffer("share", torch.zeros(()))

    @classmethod
    def shaped_for(
        cls,
        weights: Mapping[str, Tensor],
        answers: Sequence[str],
        network_for: Callable[[Sequence[str]], Student],
    ) -> Self | None:
        """Ready to load a checkpoint's weights, if those have any heads."""
        tasks = []
        prefixes = (f"{NAME}.tasks.{n}" for n in count())
        for task in takewhile(lambda task: f"{task}.ridge" in weights, prefixes):
            columns, common, ridge = (weights[f"{task}.{part}"] for part in PARTS)
            has_expert = f"{task}.expert.head.weight" in weights
            expert = network_for([answers[n] for n in columns.tolist()]) if has_expert else None
            tasks.append(TaskHead(columns, common, ridge, expert))
        ordered = weights.get(f"{NAME}.ordered_router", torch.empty(0, 0)).shape[1]
        return cls(tasks, len(tasks) - ordered) if tasks else None

    def mix(
        self, student: Student, logits: Tensor, patches: Tensor, questions: Sequence[str]
    ) -> Tensor:
        """Log-probabilities. Ridge scores estimate probabilities, so the two are averaged."""
        settled, left = self.settled(student, patches, questions)
        chances = settled + left.sum(1, keepdim=True) * logits.softmax(1)
        return chances.clamp(min=1e-12).log().log_softmax(1)

    def settled(
        self, student: Student, patches: Tensor, questions: Sequence[str]
    ) -> tuple[Tensor, Tensor]:
        """The probability that the analytic heads and the experts give, as rows × answers.

        With it comes the share that each task without an expert leaves to the student's own
        network, as rows × tasks.
        """
        seen = student.standardised(patches)
        is_ordered = [n >= self.unordered for n in range(len(self.tasks))]
        features = {
            ordered: random_features(seen, questions, self._size, ordered)
            for ordered in set(is_ordered)
        }
        routes = self._routes(features)
        scores = routes.new_zeros(len(routes), len(student.answers))
        networks = torch.zeros_like(scores)
        for task, route, ordered in zip(self, routes.T[..., None], is_ordered, strict=True):
            scores[:, task.common] += route * (features[ordered] @ task.ridge)
            if task.expert:
                networks[:, task.columns] += route * task.expert(patches, questions).softmax(1)
        scores = scores.clamp(min=0)
        scores = scores / scores.sum(1, keepdim=True).clamp(min=1)
        # A question in words that no head has met is left to the networks.
        words = hashed_words(questions, patches.device)[..., 0]
        met = (self.familiar[words] & (words > 0)).sum(1) / (words > 0).sum(1)
        share = (self.share * met.square())[:, None]
        lacks_expert = routes.new_tensor([task.expert is None for task in self])
        return share * scores + (1 - share) * networks, (1 - share) * routes * lacks_expert

    def _routes(self, features: Mapping[bool, Tensor]) -> Tensor:
        """Each task's weight for each row, from the features with and without the words' order."""
        routers = {False: self.router, True: self.ordered_router}
        routes = {
            ordered: (ROUTER_SHARPNESS * routing_features(values) @ routers[ordered]).softmax(1)
            for ordered, values in features.items()
        }
        if len(routes) == 1:
            return routes[not self.unordered]
        first, later = routes[False].tensor_split([self.unordered], dim=1)
        return torch.cat([first, later.sum(1, keepdim=True) * routes[True]], dim=1)

    def __iter__(self) -> Iterator[TaskHead]:
        return (task for task in self.tasks if isinstance(task, TaskHead))


def by_task(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Release 0.1.0 kept the analytic heads as one array of tasks × features × all answers."""
    migrated = dict(weights)
    for n, ridge in enumerate(migrated.pop(f"{NAME}.heads", ())):
        (used,) = ridge.any(0).nonzero(as_tuple=True)
        parts = zip(PARTS, (used, used, ridge[:, used]), strict=True)
        migrated |= {f"{NAME}.tasks.{n}.{part}": values for part, values in parts}
    return migrated
