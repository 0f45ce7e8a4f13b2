"""The temperature at which a teacher's logits make the true answers likeliest."""

import math
from collections.abc import Callable

import numpy as np

from logitbank.cache.values import Mask, Positions, Values, row_blocks

COLDEST, HOTTEST = 1e-6, 1e6
HALVINGS = 30
# Plenty for one number. More rows are thinned evenly.
MOST_ROWS, MOST_CELLS = 10_000, 2**23
# Of the rows at some positions: the logits, the allowed answers, and the true one's column, which
# is -1 where that is not allowed.
Read = Callable[[Positions], tuple[Values, Mask, Positions]]


def fitted_temperature(read: Read, rows: int, answers: int) -> float:
    """The softmax is over the allowed answers. A row whose true answer is not is left out.

    A teacher that is no better than chance gets the hottest, and so is all but flat.
    """
    counts = np.concatenate([_choices(*read(np.r_[some])) for some in row_blocks(rows, answers)])
    # A row with one candidate is certain at any temperature.
    if not len(telling := np.flatnonzero(counts > 1)):
        return 1.0
    most = max(1, min(MOST_ROWS, MOST_CELLS // counts.max()))
    telling = telling[:: math.ceil(len(telling) / most)]
    # Each row's allowed answers are moved to its front.
    allowed = np.arange(counts.max()) < counts[telling, None]
    scores, truth = np.zeros(allowed.shape), np.empty(len(telling), np.intp)
    for some in row_blocks(len(telling), answers):
        logits, own, true_columns = read(telling[some])
        scores[some][allowed[some]] = logits[own]
        truth[some] = (own & (np.arange(answers) < true_columns[:, None])).sum(1)
    scores -= scores.max(1, where=allowed, initial=-np.inf, keepdims=True)
    scores[~allowed] = 0
    # One row's worth of doubt, or a teacher that is always right would get a temperature of zero.
    true, chance = scores[np.arange(len(scores)), truth], scores.mean(1, where=allowed)
    wanted = (true.sum() + chance.mean()) / (len(scores) + 1)

    # The likelihood peaks where the expected score, which falls with heat, is the true answers'.
    cold, hot = COLDEST, HOTTEST
    for _ in range(HALVINGS):
        middle = math.sqrt(cold * hot)
        odds = np.exp(scores / middle) * allowed
        expected = ((odds * scores).sum(1) / odds.sum(1)).mean()
        cold, hot = (middle, hot) if expected > wanted else (cold, middle)
    # Rounded, so that the last bit of an exponential does not differ between machines.
    return float(f"{hot:.3g}")


def _choices(_: Values, allowed: Mask, truth: Positions) -> Positions:
    """How many answers each row allows, or none where the true one is not among them."""
    return allowed.sum(1) * (truth >= 0)
