"""What models give: scores and replies."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float32]
Positions = NDArray[np.intp]
Mask = NDArray[np.bool_]
# As many cells as are worked on at once, where a whole matrix could outgrow the memory.
BLOCK_CELLS = 2**20
# V is zero where a teacher is certain to float32's precision, and 1/V must stay finite.
LOSS_FLOOR = 1e-6


class Reply(NamedTuple):
    text: str
    ended: bool = True  # by itself, and was not cut off


def inverse(loss: Values) -> Values:
    """The LMT++ paper's logits, from a VLM's loss V."""
    return np.reciprocal(np.maximum(loss, np.float32(LOSS_FLOOR)))


def row_blocks(rows: int, width: int, cells: int | None = None) -> list[slice]:
    """Runs of rows with up to `cells` cells in each, or BLOCK_CELLS by default."""
    height = max(1, (cells or BLOCK_CELLS) // max(1, width))
    return [slice(start, min(start + height, rows)) for start in range(0, rows, height)]
