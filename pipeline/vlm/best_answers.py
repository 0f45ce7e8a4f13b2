"""Finding a row's best answers without scoring the rest.

V is a sum of losses that are never negative, so it is at least the loss of an answer's first
tokens. Once that passes the K-th best finished answer, no answer that begins so can be among the K.
"""

import heapq
import math
from bisect import insort
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import count, groupby, islice

import numpy as np

from logitbank.cache.values import Mask, Values
from logitbank.pipeline.vlm.trie import Tokens

# Gives the loss of each token that may follow, for each row's number and the tokens so far.
NextLosses = Callable[[Sequence[tuple[int, Tokens, Tokens]]], Iterable[float]]
# Each round reads all of the model's weights, so later rounds take more branches than are due.
GROWTH = 1.3


class Branch:
    """The answers that begin with some tokens. Sorted by their tokens, they are neighbours."""

    def __init__(self, answers: Sequence[Tokens], start: int, stop: int, depth: int) -> None:
        self._answers, self.start, self.stop = answers, start, stop
        self.tokens = answers[start][:depth]
        # Those that have no more tokens come first.
        self.finished = range(start, next(self._longer(), stop))

    @cached_property
    def children(self) -> list["Branch"]:
        depth = len(self.tokens)
        runs = (list(run) for _, run in groupby(self._longer(), lambda n: self._answers[n][depth]))
        return [Branch(self._answers, run[0], run[-1] + 1, depth + 1) for run in runs]

    def _longer(self) -> Iterator[int]:
        return (n for n in range(self.start, self.stop) if len(self._answers[n]) > len(self.tokens))


class AnswerTree:
    """The answers, sorted by their tokens, as the branches from one root."""

    def __init__(self, answers: Sequence[Tokens]) -> None:
        self.order = np.array(sorted(range(len(answers)), key=lambda n: list(answers[n])))
        self.root = Branch([answers[n] for n in self.order], 0, len(answers), 0)


class Search:
    """The search for one row's best answers. The branches with the lowest losses go first."""

    def __init__(self, tree: AnswerTree, wanted: Mask, best: Values) -> None:
        """`best` has the K lowest V that are known of other answers, in order, or infinities."""
        self._order, self._best = tree.order, best.tolist()
        self._wanted_before = [0, *wanted[tree.order].cumsum().tolist()]
        self._waiting: list[tuple[float, int, Branch]] = [(0.0, 0, tree.root)]
        self._numbers = count(1)
        self.losses = np.full(len(wanted), np.inf, np.float32)

    @property
    def floor(self) -> float:
        """A lower bound on the V of every wanted answer that is still unscored."""
        return self._waiting[0][0] if self._waiting else math.inf

    def due(self, share: float) -> Iterator[tuple[float, Branch, list[Branch]]]:
        """Up to `share` × K branches that may hold a better answer, each with its children."""
        for _ in range(math.ceil(share * len(self._best))):
            if self.floor < self._best[-1]:
                loss, _, branch = heapq.heappop(self._waiting)
                yield loss, branch, [c for c in branch.children if self._wants(c.start, c.stop)]

    def reach(self, branch: Branch, loss: float) -> None:
        if not math.isfinite(loss):
            # For the caller to refuse. It cannot be put in order.
            self.losses[self._order[branch.start : branch.stop]] = math.nan
            return
        for n in branch.finished:
            if self._wants(n, n + 1):
                self.losses[self._order[n]] = loss
                insort(self._best, float(np.float32(loss)))
                self._best.pop()
        if self._wants(branch.finished.stop, branch.stop):
            heapq.heappush(self._waiting, (loss, next(self._numbers), branch))

    def _wants(self, start: int, stop: int) -> bool:
        return self._wanted_before[stop] > self._wanted_before[start]


def search_together(searches: dict[int, Search], next_losses: NextLosses) -> None:
    """Finish the search of each of these rows, in rounds that all the rows share."""
    for number in count():
        share = GROWTH**number
        due = [(row, *branch) for row, search in searches.items() for branch in search.due(share)]
        if not due:
            return
        asked = [(row, b.tokens, [c.tokens[-1] for c in children]) for row, _, b, children in due]
        losses = iter(next_losses(asked))
        for row, so_far, _, children in due:
            for child, loss in zip(children, islice(losses, len(children)), strict=True):
                searches[row].reach(child, so_far + loss)
