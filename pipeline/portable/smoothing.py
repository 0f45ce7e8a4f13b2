"""Steadying the answers to one question along a video, from the frames so far alone."""

import math

from .answer import Answer

# Chosen by benchmarks/smoothing.py, for the phases of an operation.
LASTS = 300.0
# Frames that are closer than this repeat each other's mistakes, so they share one frame's weight.
INDEPENDENT_SECONDS = 1.0


class Smoother:
    """The forward filter of a hidden Markov model, whose state is the true answer.

    That answer `lasts` so many seconds on average, and is then drawn anew. So the smoother changes
    its mind once the recent frames, taken together, make a change likelier than none.
    """

    def __init__(self, lasts: float = LASTS) -> None:
        if not 0 < lasts < math.inf:
            raise ValueError("An answer must last a number of seconds above 0.")
        self._lasts = lasts
        self._belief: dict[str, float] = {}
        self._time = -math.inf  # of the last frame that was answered

    def update(self, answer: Answer, time: float) -> str | None:
        """The steady answer at the frame of this second, or None if the student abstained on it."""
        if time < self._time:
            raise ValueError("The time went back. Give each video a new Smoother.")
        if answer.abstained:
            return None
        gap, self._time = time - self._time, time
        changed, weight = -math.expm1(-gap / self._lasts), min(1, gap / INDEPENDENT_SECONDS)
        joint = {
            name: ((1 - changed) * self._belief.get(name, 0) + changed / len(answer))
            * probability**weight
            for name, probability in answer.items()
        }
        total = sum(joint.values())
        self._belief = {name: value / total for name, value in joint.items()}
        return max(joint, key=joint.__getitem__)
