"""The search for a row's best answers, against scoring them all."""

import zlib

import numpy as np
import pytest

from logitbank.pipeline.vlm.best_answers import AnswerTree, Search, search_together


def loss_of(row, tokens):
    """Of the last token. Coarse, so that there are ties, and some are free."""
    return zlib.crc32(repr((row, *tokens)).encode()) % 7 / 2


def whole_loss(row, answer):
    return sum(loss_of(row, answer[: n + 1]) for n in range(len(answer)))


def searched(answers, wanted, best, loss_of=loss_of):
    tree, asked = AnswerTree(answers), []
    searches = {row: Search(tree, wanted[row], best[row]) for row in range(len(wanted))}

    def next_losses(branches):
        asked.append([(row, tokens) for row, tokens, _ in branches])
        return [
            loss_of(row, (*tokens, t)) for row, tokens, following in branches for t in following
        ]

    search_together(searches, next_losses)
    return searches.values(), asked


@pytest.mark.parametrize("seed", range(40))
def test_no_answer_that_was_ruled_out_belonged_among_the_best(seed):
    chance = np.random.default_rng(seed)
    count, top = chance.integers(1, 80), chance.integers(1, 12)
    # Some repeat each other, and some begin with another.
    answers = [tuple(chance.integers(0, 4, chance.integers(1, 6)).tolist()) for _ in range(count)]
    wanted = chance.random((3, count)) < 0.8
    rivals = np.sort(
        np.where(chance.random((3, top)) < 0.3, chance.integers(0, 9, (3, top)), np.inf)
    )
    for row, search in enumerate(searched(answers, wanted, rivals.astype(np.float32))[0]):
        exact, scored = np.array([whole_loss(row, a) for a in answers]), np.isfinite(search.losses)
        bar = np.sort([*exact[wanted[row]], *rivals[row]])[top - 1]
        assert not (scored & ~wanted[row]).any()
        assert (search.losses[scored] == exact[scored]).all()
        assert (exact[wanted[row] & ~scored] >= search.floor).all() and search.floor >= bar
        assert np.sort([*search.losses, *rivals[row]])[top - 1] == bar


def test_it_runs_few_nodes_once_each_in_few_rounds():
    answers = [
        (a, b, c, d, 0) for a in range(9) for b in range(9) for c in range(9) for d in range(9)
    ]
    wanted, best = np.ones((8, len(answers)), bool), np.full((8, 5), np.inf, np.float32)
    _, rounds = searched(answers, wanted, best)
    nodes = [node for asked in rounds for node in asked]
    assert len(set(nodes)) == len(nodes) < 0.05 * wanted.size and len(rounds) < 20


def test_a_loss_that_is_not_a_number_rules_nothing_out():
    best = np.full((1, 1), np.inf, np.float32)
    broken = lambda _, tokens: np.nan if tokens == (2,) else 1.0  # noqa: E731
    (search,), _ = searched([(1, 0), (2, 0)], np.ones((1, 2), bool), best, broken)
    assert np.isnan(search.losses[1])
