"""What `lmt-recall` would answer on the validation rows, if the current epoch were its last.

An epoch changes only the network. The analytic heads, the router and the old tasks' experts are
therefore run once, and each epoch adds the network's part to what they gave.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from logitbank.cache.features import Features
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row, pieces
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.factory import ROWS_AT_ONCE, logits_of
from logitbank.pipeline.students.questions import questions_of
from logitbank.pipeline.students.task_heads import NAME, TaskHeads
from logitbank.pipeline.training.dataset import StepDataset
from logitbank.pipeline.training.recall_heads import add_task


class RecallValidation:
    def __init__(
        self,
        student: Student,
        dataset: StepDataset,
        common: Sequence[str],
        state: dict[str, Tensor],
    ) -> None:
        """Takes what `add_task` does, and changes none of it."""
        add_task(student, dataset, common, dict(state))
        heads: TaskHeads = getattr(student, NAME)
        delattr(student, NAME)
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
