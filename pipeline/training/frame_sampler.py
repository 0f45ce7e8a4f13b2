"""Batches of a few frames with several questions each, which can share their frame's work."""

from collections.abc import Sequence

import torch
from torch import Tensor

from logitbank.pipeline.data.rows import Row, by_frame

QUESTIONS_A_FRAME = 4


class FrameSampler:
    def __init__(self, rows: Sequence[Row]) -> None:
        """The rows of each frame must stand together."""
        frames = by_frame(rows)
        self._image_keys = [frame[0].image_key for frame in frames]
        self._counts = torch.tensor([len(frame) for frame in frames])
        self._starts = self._counts.cumsum(0) - self._counts

    def draw(self, batch_size: int) -> tuple[list[str], Tensor, Tensor]:
        """Half as many frames as `batch_size`. Each drawn row's frame among them, and position."""
        frames = torch.randint(len(self._counts), (max(1, batch_size // 2),))
        frame_of = torch.arange(len(frames)).repeat_interleave(QUESTIONS_A_FRAME)
        offsets = torch.randint(2**31, frame_of.shape) % self._counts[frames][frame_of]
        positions = self._starts[frames][frame_of] + offsets
        return [self._image_keys[n] for n in frames.tolist()], frame_of, positions
