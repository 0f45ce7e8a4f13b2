"""What a student keeps of each task: an analytic head on fixed random features, and an expert.

An analytic head is a ridge regression on random features, and an expert is the network as the task
left it. Both cover only that task's answers. A router tells which task a row is like.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import count, takewhile
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, normalize, pad

from logitbank.pipeline.runtime.kernels import quick_linear
from logitbank.pipeline.students.base import FittedHead, Student
from logitbank.pipeline.students.word_order import ORDER_WIDTH, whole_sequence, word_pairs
from logitbank.pipeline.students.words import BUCKETS, hashed_words

QUESTION_WIDTH, LAYOUT_WIDTH = 256, 2048
# Inverse length scales, on unit vectors, of the question, the mean patch and the whole grid.
SCALES = (1.4, 0.7, 0.7)
# Those of the question's pairs of words, and of its whole sequence.
PAIR_SCALE, SEQUENCE_SCALE = 0.4, 0.2
ROUTER_FEATURES = 256
ROUTER_SHARPNESS = 10.0
# The student's attribute for its `TaskHeads`, and so the start of their names in a checkpoint.
TASK_HEADS = "analytic"
PARTS = ("columns", "common", "ridge")


class _Projections(NamedTuple):
    """The fixed random tensors from which `random_features` are made."""

    words: Tensor
    shuffle: Tensor
    signs: Tensor
    directions: Tensor
    phases: Tensor
    order_directions: Tensor


@lru_cache(maxsize=1)
def _projections(patches: int, width: int, size: int, device: torch.device) -> _Projections:
    # NumPy promises never to change this generator, so checkpoints need not hold what it draws.
    chance = np.random.RandomState(0)

    def tensor(values: NDArray[np.float64]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=device)

    return _Projections(
        words=tensor(chance.standard_normal((BUCKETS, QUESTION_WIDTH))),
        shuffle=torch.tensor(chance.permutation(patches * width), device=device),
        signs=tensor(chance.choice([-1.0, 1.0], patches * width)),
        directions=tensor(chance.standard_normal((QUESTION_WIDTH + width + LAYOUT_WIDTH, size))),
        phases=tensor(chance.uniform(0, 2 * math.pi, size)),
        order_directions=tensor(chance.standard_normal((ORDER_WIDTH, size))),
    )


def random_features(
    patches: Tensor, questions: Sequence[str], size: int, ordered: bool = True
) -> Tensor:
    """Random Fourier features of a Gaussian kernel on the question times one on the image.

    Without `ordered` they ignore the words' order, as old analytic heads need.
    """
    fixed = _projections(patches.shape[1], patches.shape[2], size, patches.device)
    pieces = hashed_words(questions, patches.device)
    asked = embedding_bag(pieces.flatten(1), fixed.words, mode="sum", padding_idx=0)
    # Shuffled, signed and folded, the grid keeps its distances in far fewer numbers.
    layout = patches.flatten(1)[:, fixed.shuffle] * fixed.signs
    layout = pad(layout, (0, -layout.shape[1] % LAYOUT_WIDTH))
    layout = layout.unflatten(1, (-1, LAYOUT_WIDTH)).sum(1)
    parts = zip(SCALES, (asked, patches.mean(1), layout), strict=True)
    point = torch.cat([scale * normalize(part) for scale, part in parts], dim=1)
    angles = quick_linear(point, fixed.directions.T, fixed.phases)
    if ordered:
        words = pieces[..., 0]
        order = PAIR_SCALE * word_pairs(words) + SEQUENCE_SCALE * whole_sequence(words)
        angles = angles.addmm(order, fixed.order_directions)
    return angles.cos() * math.sqrt(2 / size)


def routing_features(features: Tensor) -> Tensor:
    """The router's input: so few features that their Gram matrix holds far less than the rows."""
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
    """Every task's `TaskHead`, and the router that weights them for each row.

    The first `unordered` tasks are from releases whose features ignored the words' order. Their
    rows may be gone, so `router` goes on in those features, and gives them their weights.
    `ordered_router` shares the rest among the later tasks, which in a new project are all of them.
    """

    router: Tensor  # routing features × all tasks
    ordered_router: Tensor  # routing features × the later tasks
    familiar: Tensor  # whether each word's bucket is in a question of the tasks so far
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
        """Task heads of the shapes that these weights need, or None if the weights have none."""
        tasks = []
        prefixes = (f"{TASK_HEADS}.tasks.{n}" for n in count())
        for task in takewhile(lambda task: f"{task}.ridge" in weights, prefixes):
            columns, common, ridge = (weights[f"{task}.{part}"] for part in PARTS)
            has_expert = f"{task}.expert.head.weight" in weights
            expert = network_for([answers[n] for n in columns.tolist()]) if has_expert else None
            tasks.append(TaskHead(columns, common, ridge, expert))
        ordered = weights.get(f"{TASK_HEADS}.ordered_router", torch.empty(0, 0)).shape[1]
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
        # A question in words that no task has asked is left to the networks.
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
    """A checkpoint's weights, with each task's analytic head under a separate name.

    Release 0.1.0 kept them as one array of tasks × features × all answers.
    """
    migrated = dict(weights)
    for n, ridge in enumerate(migrated.pop(f"{TASK_HEADS}.heads", ())):
        (used,) = ridge.any(0).nonzero(as_tuple=True)
        parts = zip(PARTS, (used, used, ridge[:, used]), strict=True)
        migrated |= {f"{TASK_HEADS}.tasks.{n}.{part}": values for part, values in parts}
    return migrated
