"""Learning-rate schedules. Each gives the share of the full rate at one optimiser step."""

import math
from collections.abc import Callable

# From the step, counted from 0, the steps in an epoch, and the epochs.
Schedule = Callable[[int, int, int], float]
WARM_UP = 0.01


def constant(step: int, epoch_steps: int, epochs: int) -> float:
    return 1.0


def cosine(step: int, epoch_steps: int, epochs: int) -> float:
    """It falls from one epoch to the next, and is level within each."""
    return (1 + math.cos(math.pi * (step // epoch_steps) / epochs)) / 2


def warm_cosine(step: int, epoch_steps: int, epochs: int) -> float:
    """It rises over the first hundredth of the steps, and falls with every step."""
    steps = epoch_steps * epochs
    warmth = min(1, (step + 1) / math.ceil(WARM_UP * steps))
    return warmth * (1 + math.cos(math.pi * step / steps)) / 2


# By the name that `train.schedule` gives.
SCHEDULES: dict[str, Schedule] = {"cosine": cosine, "constant": constant}
