"""The temperature at which a teacher's logits make the true answers likeliest."""

import math

import numpy as np
from numpy.typing import NDArray

from logitbank.cache.values import Values

COLDEST, HOTTEST = 1e-6, 1e6
HALVINGS = 30
# Plenty for one number. More rows are thinned evenly.
MOST_ROWS = 10_000


def fitted_temperature(
    logits: Values, allowed: NDArray[np.bool_], truth: NDArray[np.intp]
) -> float:
    """The softmax is over the `allowed` answers. `truth` has each row's column, which is allowed.

    A teacher that is no better than chance gets the hottest, and so is all but flat.
    """
    # A row with one candidate is certain at any temperature.
    telling = np.flatnonzero(allowed.sum(1) > 1)
    if not len(telling):
        return 1.0
    telling = telling[:: math.ceil(len(telling) / MOST_ROWS)]
    allowed, scores = allowed[telling], logits[telling].astype(np.float64)
    scores -= scores.max(1, where=allowed, initial=-np.inf, keepdims=True)
    scores[~allowed] = 0
    # One row's worth of doubt, or a teacher that is always right would get a temperature of zero.
    true, chance = scores[np.arange(len(scores)), truth[telling]], scores.mean(1, where=allowed)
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
