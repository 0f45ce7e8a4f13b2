"""The analytic head of `lmt-recall`: one ridge regression on fixed random features, for all tasks.

It estimates the probability of each answer, and of each task. The latter weight the experts, each
of which is the network as one task left it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, normalize, pad

from logitbank.pipeline.runtime.kernels import quick_linear
from logitbank.pipeline.runtime.onnx_graph import WhereWanted
from logitbank.pipeline.students.asked import Asked
from logitbank.pipeline.students.base import FittedHead, Student
from logitbank.pipeline.students.checkpoint import ExpertRecord
from logitbank.pipeline.students.questions import TracedQuestion
from logitbank.pipeline.students.word_order import ORDER_WIDTH, whole_sequence, word_pairs
from logitbank.pipeline.students.words import BUCKETS, distinct_words, hashed_words

QUESTION_WIDTH, LAYOUT_WIDTH = 256, 2048
# Inverse length scales, on unit vectors, of the question, the mean patch and the layout.
SCALES = (1.4, 1.0, 0.7)
# Those of the question's pairs of words, and of its whole sequence.
PAIR_SCALE, SEQUENCE_SCALE = 0.4, 0.2
# Added to each task's probability, so that no answer is ruled out.
LEAST_CHANCE = 1e-3
# The least probability of a task at which its expert is asked.
LEAST_ROUTE = 0.02
# A task's probability is divided by its rows to this power. With 1, every task would count alike,
# but a very small one would then win the rows of others by the regression's noise.
BALANCE = 0.5
# The student's attribute for its analytic head.
ANALYTIC = "analytic"


class _Projections(NamedTuple):
    """The fixed random tensors from which `random_features` are made."""

    words: Tensor
    shuffle: Tensor
    signs: Tensor
    directions: Tensor
    phases: Tensor
    order_directions: Tensor


@lru_cache(maxsize=2)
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


def random_features(asked: Asked, size: int) -> Tensor:
    """Random Fourier features of a Gaussian kernel on the question times one on the image."""
    return fourier_features(asked, _contrasts(asked.frame_patches), size, SCALES)


def _contrasts(patches: Tensor) -> Tensor:
    """Rows × 3 × width: the bottom against the top, right against left, and the two diagonals.

    They say where things are. Unlike the whole grid, they hardly change if a thing moves a little.
    """
    side = math.isqrt(int(patches.shape[1]) - 1) + 1
    places = torch.arange(patches.shape[1], device=patches.device)
    down, across = ((2 * n - side + 1).sign() for n in (places // side, places % side))
    signs = torch.stack([down, across, down * across]).to(patches.dtype)
    # Less the first patch, so that an image of equal patches has zeros, and no rounding errors.
    return (signs - signs.mean(1, keepdim=True)) @ (patches - patches[:, :1])


def fourier_features(
    asked: Asked, layout: Tensor, size: int, scales: Sequence[float], ordered: bool = True
) -> Tensor:
    """The features of a question, a mean patch and a layout, which is frames × any count × width.

    An angle is the sum of the question's part and the frame's, so each is worked out only once.
    """
    # While a student is traced, its sizes are tensors.
    fixed = _projections(int(layout.shape[1]), int(layout.shape[2]), size, layout.device)
    pieces, of_rows = distinct_words(asked.questions, layout.device)
    words = embedding_bag(pieces.flatten(1), fixed.words, mode="sum", padding_idx=0)
    to_words, to_image = fixed.directions.tensor_split([QUESTION_WIDTH])
    of_texts = quick_linear(scales[0] * normalize(words), to_words.T, fixed.phases)
    if ordered:
        words = pieces[..., 0]
        order = PAIR_SCALE * word_pairs(words) + SEQUENCE_SCALE * whole_sequence(words)
        of_texts = of_texts.addmm(order, fixed.order_directions)
    # Shuffled, signed and folded, a large layout keeps its distances in far fewer numbers.
    layout = layout.flatten(1)[:, fixed.shuffle] * fixed.signs
    if layout.shape[1] > LAYOUT_WIDTH:
        layout = pad(layout, (0, -layout.shape[1] % LAYOUT_WIDTH))
        layout = layout.unflatten(1, (-1, LAYOUT_WIDTH)).sum(1)
    mean = asked.frame_patches.mean(1)
    image = torch.cat([scales[1] * normalize(mean), scales[2] * normalize(layout)], dim=1)
    of_frames = quick_linear(image, to_image[: image.shape[1]].T, None)
    angles = of_texts.index_select(0, of_rows).add_(asked.of_rows(of_frames))
    return angles.cos() * math.sqrt(2 / size)


def as_probabilities(scores: Tensor) -> Tensor:
    """The nearest probabilities to each row of scores: their projection onto the simplex."""
    ranked = scores.sort(1, descending=True).values
    leading = scores.new_ones(scores.shape[1], scores.shape[1]).triu()
    excess = ((ranked @ leading - 1) / leading.sum(0)).amax(1, keepdim=True)
    return (scores - excess).clamp(min=0)


def with_known_words(share: Tensor, familiar: Tensor, questions: Sequence[str]) -> Tensor:
    """The share for each row, as rows × 1. It falls to 0 for words that no task has asked."""
    words = hashed_words(questions, familiar.device)[..., 0]
    met = (familiar[words] & (words > 0)).sum(1) / (words > 0).sum(1)
    return (share * met.square())[:, None]


def _logits_where(is_wanted: Tensor, expert: Student, asked: Asked) -> Tensor:
    """The expert's logits in the wanted rows, and zeros in the others."""
    logits = asked.frame_patches.new_zeros(is_wanted.shape[0], len(expert.answers))
    if isinstance(asked.questions, TracedQuestion):
        return WhereWanted.apply(is_wanted[:, None], expert.logits_for(asked), logits)
    (rows,) = is_wanted.nonzero(as_tuple=True)
    if len(rows):
        logits[rows] = expert.logits_for(asked.some(rows))
    return logits


class AnalyticHead(FittedHead):
    """The ridge regression, with the earlier tasks' experts. The last task's is the student."""

    ridge: Tensor  # features × (common answers + tasks)
    common: Tensor  # the columns of those answers, among the student's
    taught: Tensor  # tasks × the student's answers: whether the task has that answer
    rows: Tensor  # how many each task has
    has_expert: Tensor  # for each task. The others are left to the student's network
    familiar: Tensor  # whether each word's bucket is in a question of the tasks so far
    share: Tensor  # of the regression in the answers' probabilities

    def __init__(
        self, tensors: Mapping[str, Tensor], experts: Sequence[tuple[ExpertRecord, Student]]
    ) -> None:
        """`tensors` has those listed above. Each expert comes with the record of its file."""
        super().__init__()
        for name, values in tensors.items():
            self.register_buffer(name, values)
        self.records = [record for record, _ in experts]
        self.experts = nn.ModuleList(expert for _, expert in experts)

    def mix(self, student: Student, logits: Tensor, asked: Asked) -> Tensor:
        """Log-probabilities. Ridge scores estimate probabilities, so the two are averaged."""
        chances = self.with_network(*self.settled(student, asked), logits)
        return chances.clamp(min=1e-12).log().log_softmax(1)

    def attention(self, student: Student, own: Tensor, asked: Asked) -> Tensor | None:
        """For each row, the attention of its likeliest task's expert."""
        likeliest = self._estimates(student, asked)[2].argmax(1)
        for task, expert in self._earlier_experts():
            (rows,) = (likeliest == task).nonzero(as_tuple=True)
            if len(rows) and (of_expert := expert.attention_for(asked.some(rows))) is not None:
                own = own.index_copy(0, rows, of_expert)
        return own

    def settled(self, student: Student, asked: Asked) -> tuple[Tensor, Tensor]:
        """The probability that the regression and the earlier experts give, as rows × answers.

        With it comes the share that is left to the student's own network, as rows × 2 × answers:
        for the tasks that have no expert, and as the last task's expert.
        """
        of_answers, by_rows, routes = self._estimates(student, asked)
        scores = routes.new_zeros(routes.shape[0], self.taught.shape[1])
        scores[:, self.common] = of_answers.clamp(min=0)
        # Each answer gains from the balancing what its tasks do.
        taught = self.taught.float()
        scores = scores * (routes @ taught) / (by_rows @ taught).clamp(min=1e-9)
        scores = scores / scores.sum(1, keepdim=True).clamp(min=1)

        networks = torch.zeros_like(scores)
        for task, expert in self._earlier_experts():
            # Where its task is unlikely, an expert is not run, and gives its answers equal chances.
            logits = _logits_where(routes[:, task] >= LEAST_ROUTE, expert, asked)
            networks = networks + routes[:, task, None] * self._within(task, logits)
        left = [(routes * ~self.has_expert).sum(1), routes[:, -1] * self.has_expert[-1]]
        share = with_known_words(self.share, self.familiar, asked.questions)
        # The regression knows no rare answer, so it takes no share of those.
        rest = torch.ones_like(scores)
        rest[:, self.common] = (1 - share).expand(-1, len(self.common))
        return share * scores + rest * networks, torch.stack(left, dim=1)[..., None] * rest[:, None]

    def with_network(self, settled: Tensor, left: Tensor, logits: Tensor) -> Tensor:
        """The probabilities, from what `settled` gave and the logits of the student's network."""
        return settled + left[:, 0] * logits.softmax(1) + left[:, 1] * self._within(-1, logits)

    def _estimates(self, student: Student, asked: Asked) -> tuple[Tensor, Tensor, Tensor]:
        """The common answers' scores, and the tasks' probabilities before and after balancing."""
        patches = student.standardised(asked.frame_patches)
        features = random_features(replace(asked, frame_patches=patches), len(self.ridge))
        of_answers, of_tasks = (features @ self.ridge).tensor_split([len(self.common)], dim=1)
        by_rows = normalize(as_probabilities(of_tasks) + LEAST_CHANCE, p=1)
        return of_answers, by_rows, normalize(by_rows / self.rows**BALANCE, p=1)

    def _earlier_experts(self) -> Iterator[tuple[int, Any]]:
        """Each with its task's number, the latest first."""
        tasks = self.has_expert[:-1].nonzero()[:, 0].tolist()
        return zip(reversed(tasks), reversed(self.experts), strict=False)

    def _within(self, task: int, logits: Tensor) -> Tensor:
        """An expert's probabilities among its task's answers, as rows × all answers."""
        logits = pad(logits, (0, self.taught.shape[1] - logits.shape[1]))
        return logits.masked_fill(~self.taught[task], -math.inf).softmax(1)
