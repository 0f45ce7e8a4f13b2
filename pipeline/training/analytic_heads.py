"""Adding one task's analytic head to those of the tasks before."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from logitbank.pipeline.data.rows import Row, pieces
from logitbank.pipeline.students.analytic import AnalyticHeads, random_features, routing_features
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.loading import load_student
from logitbank.pipeline.students.words import hashed_words
from logitbank.pipeline.training import ridge
from logitbank.pipeline.training.dataset import StepDataset

ROWS_AT_ONCE = 1024


def add_head(
    student: Student, dataset: StepDataset, rows: Sequence[Row], state: dict[str, Tensor]
) -> None:
    """Give the student its parent's heads and one fitted on `rows`, and add to the router."""
    run, options = dataset.run, dataset.run.options
    new = AnalyticHeads(run.step, options.features, len(student.answers)).to(dataset.device)
    if run.parent and (old := getattr(load_student(run.parent), "analytic", None)):
        new.heads[:-1, :, : old.heads.shape[2]], new.familiar = old.heads, old.familiar
    gram = state.get("router.gram", new.router.new_zeros(len(new.router), len(new.router)))
    sums = pad(state.get("router.sums", new.router[:, :0]), (0, 1))

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        for some in pieces(rows, ROWS_AT_ONCE):
            questions = [row.question for row in some]
            patches = dataset.patches([row.image_key for row in some])
            features = random_features(patches, questions, options.features)
            routing = routing_features(features)
            gram.addmm_(routing.T, routing)
            sums[:, -1] += routing.sum(0)
            new.familiar[hashed_words(questions, dataset.device)[..., 0]] = True
            labels = student.columns([row.answer for row in some])
            yield features, one_hot(labels, len(student.answers)).to(torch.float32)

    if rows:
        new.heads[-1] = ridge.fit(batches(), options.ridge, len(rows) < options.features)
    new.router.copy_(ridge.solve(gram, sums, options.ridge))
    new.share.fill_(options.analytic_share)
    student.analytic = new
    state.update({"router.gram": gram, "router.sums": sums})
