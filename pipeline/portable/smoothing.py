"""Steadying the answers to one question along a video, from the frames so far alone."""

import math

from .answer import Answer

# In seconds. It is short, as a student's mistakes last, and a longer mean only adds delay.
HALF_LIFE = 0.5
# These two were chosen by benchmarks/smoothing.py, for the phases of an operation.
PATIENCE, ODDS = 20.0, 8.0
LEAST_PROBABILITY = 1e-12


class Smoother:
    """Hysteresis on a moving geometric mean of the probabilities. It goes by time, not by frames.

    An answer takes over at once if it is `odds` times as likely as the one that is held. The odds
    that it needs fall to even once the held one has not been the likeliest for `patience` seconds.
    """

    def __init__(self, patience: float = PATIENCE, odds: float = ODDS) -> None:
        if not 0 < patience < math.inf:
            raise ValueError("The patience must be a number of seconds above 0.")
        self._patience, self._margin = patience, math.log(odds)
        # Each answer's mean log probability, and the sum of the frames' weights in it.
        self._means: dict[str, float] = {}
        self._weight = 0.0
        self._held: str | None = None
        # The seconds of the last frame that was answered, and of the last at which `_held` led.
        self._time = self._led = -math.inf

    def update(self, answer: Answer, time: float) -> str | None:
        """The steady answer at the frame of this second, or None if the student abstained on it."""
        if time < self._time:
            raise ValueError("The time went back. Give each video a new Smoother.")
        if answer.abstained:
            return None
        self._weight = 1 + self._weight * 0.5 ** ((time - self._time) / HALF_LIFE)
        self._time, means = time, self._means
        for name, probability in answer.items():
            mean = means.get(name, 0)
            means[name] = mean + (math.log(probability + LEAST_PROBABILITY) - mean) / self._weight
        best = max(means, key=means.__getitem__)
        needed = self._margin * max(0, 1 - (time - self._led) / self._patience)
        if self._held is None or self._held == best or means[best] - means[self._held] >= needed:
            self._held, self._led = best, time
        return self._held
