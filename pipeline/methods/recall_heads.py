"""The part of `lmt-recall` that needs torch: fitting each task's analytic head, expert and router.

The layers themselves are in students/task_heads.py, as a checkpoint loads without its method.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from logitbank.cache.features import Features
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row, pieces
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.factory import ROWS_AT_ONCE, load_student, logits_of, student_for
from logitbank.pipeline.students.questions import questions_of
from logitbank.pipeline.students.task_heads import (
    TASK_HEADS,
    TaskHead,
    TaskHeads,
    random_features,
    routing_features,
)
from logitbank.pipeline.students.words import BUCKETS, hashed_words
from logitbank.pipeline.training.dataset import StepDataset

# How many rows have their random features in memory at once.
FITTED_AT_ONCE = 1024


def _solve(gram: Tensor, sums: Tensor, ridge: float) -> Tensor:
    """(gram + ridge · I)⁻¹ · sums, worked out in float64."""
    penalised = gram.to(torch.float64, copy=True)
    penalised.diagonal().add_(ridge)
    return torch.cholesky_solve(sums.double(), torch.linalg.cholesky(penalised)).float()


def fit_ridge(batches: Iterable[tuple[Tensor, Tensor]], ridge: float, few_rows: bool) -> Tensor:
    """The weights of a ridge regression, as features × targets, from batches of both.

    With `few_rows`, fewer than the features, it solves the smaller, dual problem.
    """
    if few_rows:
        features, targets = (torch.cat(parts) for parts in zip(*batches, strict=True))
        return features.T @ _solve(features @ features.T, targets, ridge)
    gram = sums = torch.zeros(())
    for features, targets in batches:
        gram, sums = gram + (features.T @ features).double(), sums + features.T @ targets
    return _solve(gram, sums, ridge)


def add_task(
    student: Student, dataset: StepDataset, common: Sequence[str], state: dict[str, Tensor]
) -> None:
    """Give the student its parent's task heads and this task's, and add the task to the router.

    The analytic head has the `common` answers. On any other row, it learns to give nothing.
    """
    run, options = dataset.run, dataset.run.options
    old = getattr(load_student(run.parent), TASK_HEADS, None) if run.parent else None
    familiar = old.familiar if old else torch.zeros(BUCKETS, device=dataset.device).bool()
    columns = student.columns(common).long()
    unordered = old.unordered if old else 0
    routers = ("ordered_router", "router") if unordered else ("ordered_router",)
    grams, sums = defaultdict(list), defaultdict(list)

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        for some in pieces(dataset.rows, FITTED_AT_ONCE):
            questions = [row.question for row in some]
            patches = student.standardised(dataset.patches([row.image_key for row in some]))
            features = random_features(patches, questions, options.features)
            for name in routers:
                routed = features
                if name == "router":
                    routed = random_features(patches, questions, options.features, ordered=False)
                routing = routing_features(routed)
                grams[name].append(routing.T @ routing)
                sums[name].append(routing.sum(0))
            familiar[hashed_words(questions, dataset.device)[..., 0]] = True
            labels = student.columns([row.answer for row in some])
            yield features, (labels[:, None] == columns).float()

    weights = fit_ridge(batches(), options.ridge, len(dataset.rows) < options.features)
    answers = run.answers
    expert = _expert(student, dataset, answers) if options.experts else None
    head = TaskHead(student.columns(answers), columns, weights, expert)
    heads = TaskHeads([*(old or ()), head], unordered).to(dataset.device)
    for name in routers:
        gram = state.get(f"{name}.gram", 0) + torch.stack(grams[name]).sum(0)
        earlier = state.get(f"{name}.sums", gram[:, :0])
        totals = torch.cat([earlier, torch.stack(sums[name]).sum(0)[:, None]], dim=1)
        state |= {f"{name}.gram": gram, f"{name}.sums": totals}
        heads.get_buffer(name).copy_(_solve(gram, totals, options.ridge))
    heads.familiar.copy_(familiar)
    heads.share.fill_(options.analytic_share)
    student.add_module(TASK_HEADS, heads.eval())


def _expert(student: Student, dataset: StepDataset, answers: Sequence[str]) -> Student:
    """A copy of the network, with its head's rows for these answers alone."""
    expert = student_for(dataset.run.student, dataset.run.encoder, answers)
    columns = student.columns(answers)
    head = {f"head.{name}": rows[columns] for name, rows in student.head.state_dict().items()}
    expert.load_state_dict(student.state_dict() | head)
    return expert


class RecallValidation:
    """What `lmt-recall` would answer on the validation rows, if the current epoch were its last.

    An epoch changes only the network. The analytic heads, the router and the old tasks' experts
    are therefore run once, and each epoch adds the network's part to what they gave.
    """

    def __init__(
        self,
        student: Student,
        dataset: StepDataset,
        common: Sequence[str],
        state: dict[str, Tensor],
    ) -> None:
        """It takes the arguments of `add_task`, but leaves the student and the state unchanged."""
        add_task(student, dataset, common, dict(state))
        heads: TaskHeads = getattr(student, TASK_HEADS)
        delattr(student, TASK_HEADS)
        *_, newest = heads
        # The answers that the network will give for the new task: as its expert, only that task's.
        self._columns = newest.columns.tolist() if newest.expert else slice(None)
        newest.expert = None
        self._tasks = dataset.validation
        self._settled = [_settled(heads, student, *task) for task in self._tasks]

    def probabilities(self, student: Student) -> list[Values]:
        """Rows × answers for each task, with the network as it is now."""
        found = []
        for (rows, features), (settled, left) in zip(self._tasks, self._settled, strict=True):
            logits = logits_of(student, rows, features)
            chances = settled + left[:, :-1].sum(1, keepdims=True) * softmax(logits, 1)
            chances[:, self._columns] += left[:, -1:] * softmax(logits[:, self._columns], 1)
            found.append(chances)
        return found


@torch.no_grad()
def _settled(
    heads: TaskHeads, student: Student, rows: Sequence[Row], features: Features
) -> tuple[Values, Values]:
    """`TaskHeads.settled`, for any number of rows."""
    device, parts = student.head.weight.device, []
    for some in pieces(rows, ROWS_AT_ONCE):
        patches = torch.from_numpy(features.read([row.image_key for row in some])).to(device)
        found = heads.settled(student, patches, questions_of(some, features.questions, device))
        parts.append([values.cpu().numpy() for values in found])
    settled, left = map(np.concatenate, zip(*parts, strict=True))
    return settled, left
