"""What `lmt-recall` fits for each task: an analytic head by ridge regression, and an expert."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from logitbank.pipeline.data.rows import pieces
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.factory import load_student, student_for
from logitbank.pipeline.students.task_heads import (
    NAME,
    TaskHead,
    TaskHeads,
    random_features,
    routing_features,
)
from logitbank.pipeline.students.words import BUCKETS, hashed_words
from logitbank.pipeline.training.dataset import StepDataset

ROWS_AT_ONCE = 1024


def solve(gram: Tensor, sums: Tensor, ridge: float) -> Tensor:
    penalised = gram.to(torch.float64, copy=True)
    penalised.diagonal().add_(ridge)
    return torch.cholesky_solve(sums.double(), torch.linalg.cholesky(penalised)).float()


def fit(batches: Iterable[tuple[Tensor, Tensor]], ridge: float, few_rows: bool) -> Tensor:
    """Features × targets, from batches of both. `few_rows` says that there are more features."""
    if few_rows:
        features, targets = (torch.cat(parts) for parts in zip(*batches, strict=True))
        return features.T @ solve(features @ features.T, targets, ridge)
    gram = sums = torch.zeros(())
    for features, targets in batches:
        gram, sums = gram + (features.T @ features).double(), sums + features.T @ targets
    return solve(gram, sums, ridge)


def add_task(
    student: Student, dataset: StepDataset, common: Sequence[str], state: dict[str, Tensor]
) -> None:
    """Give the student its parent's heads and this task's, and add the task to the router.

    The analytic head has the `common` answers. On any other row, it learns to give nothing.
    """
    run, options = dataset.run, dataset.run.options
    old = getattr(load_student(run.parent), NAME, None) if run.parent else None
    familiar = old.familiar if old else torch.zeros(BUCKETS, device=dataset.device).bool()
    columns = student.columns(common).long()
    unordered = old.unordered if old else 0
    routers = ("ordered_router", "router") if unordered else ("ordered_router",)
    grams, sums = defaultdict(list), defaultdict(list)

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        for some in pieces(dataset.rows, ROWS_AT_ONCE):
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

    weights = fit(batches(), options.ridge, len(dataset.rows) < options.features)
    answers = sorted({row.answer for row in dataset.rows})
    expert = _expert(student, dataset, answers) if options.experts else None
    head = TaskHead(student.columns(answers), columns, weights, expert)
    heads = TaskHeads([*(old or ()), head], unordered).to(dataset.device)
    for name in routers:
        gram = state.get(f"{name}.gram", 0) + torch.stack(grams[name]).sum(0)
        earlier = state.get(f"{name}.sums", gram[:, :0])
        totals = torch.cat([earlier, torch.stack(sums[name]).sum(0)[:, None]], dim=1)
        state |= {f"{name}.gram": gram, f"{name}.sums": totals}
        heads.get_buffer(name).copy_(solve(gram, totals, options.ridge))
    heads.familiar.copy_(familiar)
    heads.share.fill_(options.analytic_share)
    student.add_module(NAME, heads.eval())


def _expert(student: Student, dataset: StepDataset, answers: Sequence[str]) -> Student:
    """A copy of the network, with the head's rows for these answers alone."""
    expert = student_for(dataset.run.student, dataset.run.encoder, answers)
    columns = student.columns(answers)
    head = {f"head.{name}": rows[columns] for name, rows in student.head.state_dict().items()}
    expert.load_state_dict(student.state_dict() | head)
    return expert
