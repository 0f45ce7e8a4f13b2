"""What models give: scores and replies."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float32]
# V is zero where a teacher is certain to float32's precision, and 1/V must stay finite.
LOSS_FLOOR = 1e-6


class Reply(NamedTuple):
    text: str
    ended: bool = True  # by itself, and was not cut off


def inverse(loss: Values) -> Values:
    """The LMT++ paper's logits, from a VLM's loss V."""
    return np.reciprocal(np.maximum(loss, np.float32(LOSS_FLOOR)))
