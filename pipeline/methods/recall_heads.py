"""The part of `lmt-recall` that needs torch: adding a task to the analytic head.

The head itself is in students/analytic_head.py, as a checkpoint loads without its method.

A ridge regression over all tasks needs the Gram matrix of the old rows' features. That is 268 MB at
8,192 features, and would tell of each row whether it was among them. So only its *main directions*
are kept, and the rest is taken to be spread evenly. Each task then moves the weights so as to fit
its own rows, and to change the old rows' scores least.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import pad

from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row, pieces
from logitbank.pipeline.runtime.kernels import quick_linear
from logitbank.pipeline.students.analytic_head import ANALYTIC, AnalyticHead, random_features
from logitbank.pipeline.students.asked import Asked, frames_of
from logitbank.pipeline.students.base import Student
from logitbank.pipeline.students.checkpoint import WEIGHTS, ExpertRecord
from logitbank.pipeline.students.factory import asked_of, load_student
from logitbank.pipeline.students.task_heads import Handover, TaskHeads
from logitbank.pipeline.students.words import BUCKETS, hashed_words
from logitbank.pipeline.training.dataset import StepDataset

# How many rows' features are made at once, and how many rows of a Gram matrix.
FITTED_AT_ONCE = 1024
MOST_DIRECTIONS = 128
# A direction is worth keeping if it has more weight than one row can give it, which is about 1.
LEAST_WEIGHT = 1.2
# Any mix of the kept directions takes less than this share of its weight from any one image.
MOST_FROM_AN_IMAGE = 0.5
DIRECTIONS = "directions"


def _add_products(gram: Tensor, vectors: Tensor) -> None:
    """Add vectors · vectorsᵀ to the lower triangle of `gram`, with no copy of its size."""
    vectors = vectors.contiguous()
    for start in range(0, len(gram), FITTED_AT_ONCE):
        end = start + FITTED_AT_ONCE
        gram[start:end, :end] += quick_linear(vectors[start:end], vectors[:end], None)


def _solve(gram: Tensor, sums: Tensor, penalty: float) -> Tensor:
    """(gram + penalty · I)⁻¹ · sums. `gram`, in float64, is overwritten by its Cholesky factor."""
    gram.diagonal().add_(penalty)
    torch.linalg.cholesky(gram.T, upper=True, out=gram.T)
    half = solve_triangular(gram, sums.double(), upper=False)
    return solve_triangular(gram.T, half, upper=True).float()


def _main_directions(rows: Tensor, penalty: float = 0.0) -> Tensor:
    """A few rows with nearly the Gram matrix of these, less penalty · I, where that is largest."""
    _, lengths, directions = torch.svd_lowrank(rows, min(MOST_DIRECTIONS, *rows.shape))
    weights = lengths.square() - penalty
    kept = weights >= LEAST_WEIGHT
    return (directions[:, kept] * weights[kept].sqrt()).T.float()


def fit_ridge(
    batches: Iterable[tuple[Tensor, Tensor]], penalty: float, few_rows: bool
) -> tuple[Tensor, Tensor]:
    """A ridge regression's weights, as features × targets, and the features' main directions.

    With `few_rows`, fewer than the features, it solves the smaller, dual problem.
    """
    if few_rows:
        features, targets = (torch.cat(parts) for parts in zip(*batches, strict=True))
        gram = features.new_zeros(len(features), len(features), dtype=torch.float64)
        _add_products(gram, features)
        return features.T @ _solve(gram, targets, penalty), _main_directions(features)
    for number, (features, targets) in enumerate(batches):
        if not number:
            gram = features.new_zeros(features.shape[1], features.shape[1], dtype=torch.float64)
            sums = features.new_zeros(features.shape[1], targets.shape[1])
        # There may be no old directions, and oneDNN refuses an empty product.
        if len(features):
            _add_products(gram, features.T)
        sums.addmm_(features.T, targets)
    weights = _solve(gram, sums, penalty)
    return weights, _main_directions(gram.T, penalty)


class Fitted(NamedTuple):
    head: AnalyticHead
    directions: Tensor  # the main ones of all rows so far, for `keep_directions`
    state: dict[str, Tensor]  # what is to change in the method's


@torch.random.fork_rng(devices=[])
def add_task(
    student: Student, dataset: StepDataset, common: Sequence[str], state: dict[str, Tensor]
) -> Fitted:
    """The parent's analytic head and experts, with this task added. No epoch changes them.

    The regression gains the `common` answers. For any other answer it learns to give nothing.
    """
    options, device = dataset.run.options, dataset.device
    old, experts = _inherited(dataset)
    gained = [n for n in student.columns(common).tolist() if n not in old.common]
    columns = torch.cat([old.common, old.common.new_tensor(gained)])
    of_answers, of_tasks = old.ridge.tensor_split([len(old.common)], dim=1)
    start = torch.cat([pad(of_answers, (0, len(gained))), pad(of_tasks, (0, 1))], dim=1)
    directions = state.get(DIRECTIONS, start.T[:0]).float()
    familiar = old.familiar.clone()

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        """Features, and by how much their scores are to change."""
        yield directions, directions.new_zeros(len(directions), start.shape[1])
        for rows, asked in _standardised(student, dataset):
            features = random_features(asked, options.features)
            familiar[hashed_words(asked.questions, device)[..., 0]] = True
            answers = student.columns([row.answer for row in rows])[:, None] == columns
            targets = pad(pad(answers.float(), (0, len(old.rows))), (0, 1), value=1.0)
            yield features, targets - features @ start if len(old.rows) else targets

    # Each row's features have a length of 1, so the old Gram matrix's trace is the count of rows.
    rest = max(0.0, float(old.rows.sum() - directions.square().sum())) / options.features
    few_rows = len(directions) + len(dataset.rows) < options.features
    change, directions = fit_ridge(batches(), options.ridge + rest, few_rows)

    taught = pad(old.taught, (0, len(student.answers) - old.taught.shape[1], 0, 1))
    taught[-1, student.columns(dataset.run.answers)] = True
    tensors = {
        "ridge": start + change,
        "common": columns,
        "taught": taught,
        "rows": pad(old.rows, (0, 1), value=len(dataset.rows)),
        "has_expert": pad(old.has_expert & options.experts, (0, 1), value=options.experts),
        "familiar": familiar,
        "share": start.new_tensor(options.analytic_share),
    }
    changed: dict[str, Tensor] = {}
    if released := experts and getattr(experts[0][1], ANALYTIC, None):
        tensors["router"], changed = _extend_router(released, student, dataset, state)
    head = (Handover if released else AnalyticHead)(tensors, experts)
    return Fitted(head.eval(), directions, changed)


def keep_directions(
    directions: Tensor, student: Student, dataset: StepDataset, state: dict[str, Tensor]
) -> None:
    """Put the directions into `state`, the heaviest first, but none that singles out an image."""
    images = {key: n for n, key in enumerate({row.image_key for row in dataset.rows})}
    # Images × directions: how much of each direction's weight comes from that image's rows.
    shares = directions.new_zeros(len(images), len(directions))
    for rows, asked in _standardised(student, dataset):
        features = random_features(asked, directions.shape[1])
        of_rows = (features @ directions.T / directions.square().sum(1)).square()
        for row, share in zip(rows, of_rows, strict=True):
            shares[images[row.image_key]] += share
    kept: list[int] = []
    for n in range(len(directions)):
        if shares[:, [*kept, n]].sum(1).max() < MOST_FROM_AN_IMAGE:
            kept.append(n)
    state[DIRECTIONS] = directions[kept].half()


def _inherited(dataset: StepDataset) -> tuple[AnalyticHead, list[tuple[ExpertRecord, Student]]]:
    """The parent's analytic head, or one of no tasks, and the experts that the new one needs."""
    parent, options = dataset.run.parent, dataset.run.options
    if not parent:
        return _empty_head(dataset), []
    network = load_student(parent)
    last = ExpertRecord(step=parent.about["step"], weights=parent.files[WEIGHTS]), network
    head = getattr(network, ANALYTIC, None)
    if not isinstance(head, AnalyticHead):
        return _empty_head(dataset), [last] if head else []
    if len(head.ridge) != options.features:
        raise LogitbankError(
            f"{parent.folder} has an analytic head of {len(head.ridge)} features. Give each step "
            "the same `features` option."
        )
    delattr(network, ANALYTIC)
    experts: list[tuple[ExpertRecord, Any]] = list(zip(head.records, head.experts, strict=True))
    if not options.experts:
        return head, experts[: isinstance(head, Handover)]
    return head, [*experts, last] if head.has_expert[-1] else experts


def _empty_head(dataset: StepDataset) -> AnalyticHead:
    tensors = {
        "ridge": torch.zeros(dataset.run.options.features, 0),
        "common": torch.zeros(0, dtype=torch.long),
        "taught": torch.zeros(0, 0, dtype=torch.bool),
        "rows": torch.zeros(0),
        "has_expert": torch.zeros(0, dtype=torch.bool),
        "familiar": torch.zeros(BUCKETS, dtype=torch.bool),
    }
    return AnalyticHead(tensors, []).to(dataset.device)


def _standardised(student: Student, dataset: StepDataset) -> Iterator[tuple[Sequence[Row], Asked]]:
    """The task's rows a few at a time, with their standardised patches and their questions."""
    for rows in pieces(dataset.rows, FITTED_AT_ONCE):
        keys, frames = frames_of(rows, dataset.device)
        patches = student.standardised(dataset.patches(keys))
        yield rows, Asked(patches, [row.question for row in rows], frames)


def _extend_router(
    heads: TaskHeads, student: Student, dataset: StepDataset, state: dict[str, Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The router of an earlier release's heads with this task added, and its new sums."""
    parts = _standardised(student, dataset)
    routing = torch.cat([heads.routing(asked.patches, asked.questions) for _, asked in parts])
    gram = state["router.gram"] + routing.T @ routing
    sums = torch.cat([state["router.sums"], routing.sum(0)[:, None]], dim=1)
    router = _solve(gram.to(torch.float64, copy=True), sums, dataset.run.options.ridge)
    return router, {"router.gram": gram, "router.sums": sums}


class RecallValidation:
    """What `lmt-recall` would answer on the validation rows, if the current epoch were its last.

    An epoch changes only the network. The regression and the old tasks' experts are therefore run
    once, and each epoch adds the network's part to what they gave.
    """

    def __init__(self, student: Student, dataset: StepDataset, head: AnalyticHead) -> None:
        self._head, self._dataset = head, dataset
        self._settled = [_settled(self._head, student, *task) for task in dataset.validation]

    def probabilities(self, logits: Sequence[Values]) -> list[Values]:
        """Rows × answers for each task, from the network's logits on its rows."""
        return [
            self._head.with_network(*settled, self._dataset.tensor(values)).cpu().numpy()
            for settled, values in zip(self._settled, logits, strict=True)
        ]


@torch.no_grad()
def _settled(
    head: AnalyticHead, student: Student, rows: Sequence[Row], features: Features
) -> tuple[Tensor, Tensor]:
    """`AnalyticHead.settled`, for any number of rows."""
    parts = [head.settled(student, asked) for asked in asked_of(student, rows, features)]
    settled, left = map(torch.cat, zip(*parts, strict=True))
    return settled, left
