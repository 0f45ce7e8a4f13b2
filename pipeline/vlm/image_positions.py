"""Where the images lie among the tokens of the pass that is running. VP-LoRA's blocks read it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from logitbank.pipeline.runtime.device import send


class ImagePositions:
    def __init__(self) -> None:
        # For each shape of image: images × height × width, of positions in the flattened batch.
        self.grids: list[Tensor] = []
        # Results that several layers of this pass share.
        self.shared: dict[object, list[Tensor]] = {}

    def set(self, images: Sequence[tuple[int, tuple[int, int]]], device: torch.device) -> None:
        """`images` has each one's first position, and its height and width in tokens."""
        firsts: dict[tuple[int, int], list[int]] = {}
        for first, grid in images:
            firsts.setdefault(grid, []).append(first)
        self.grids = [
            send(np.add.outer(own, np.arange(height * width).reshape(height, width)), device)
            for (height, width), own in firsts.items()
        ]
        self.shared = {}
