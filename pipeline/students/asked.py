"""What a student takes: questions, and the patches of the frames that they are about."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.device import send


@dataclass(frozen=True)
class Asked:
    """Some rows. A frame that several of them share need go through a network only once."""

    frame_patches: Tensor  # frames × patches × features
    questions: Sequence[str]
    frames: Tensor | None = None  # each row's frame. With None, every row has its own
    # Rows × 4 for rows that are trained on with their boxes, with NaN where one has none.
    boxes: Tensor | None = None

    @cached_property
    def patches(self) -> Tensor:
        """Rows × patches × features."""
        return self.of_rows(self.frame_patches)

    def of_rows(self, of_frames: Tensor) -> Tensor:
        """For each row, what was worked out for its frame."""
        return of_frames if self.frames is None else of_frames.index_select(0, self.frames)

    def some(self, rows: Tensor) -> "Asked":
        """The rows at these positions, with only their frames."""
        used, frames = self.frame_numbers()[rows].unique(return_inverse=True)
        return Asked(self.frame_patches[used], [self.questions[n] for n in rows.tolist()], frames)

    def followed_by(self, *others: "Asked") -> "Asked":
        """These rows and then the others', for one pass."""
        if not others:
            return self
        parts, frames, before = (self, *others), [], 0
        for part in parts:
            frames.append(before + part.frame_numbers())
            before += len(part.frame_patches)
        return Asked(
            torch.cat([part.frame_patches for part in parts]),
            [question for part in parts for question in part.questions],
            torch.cat(frames),
        )

    def frame_numbers(self) -> Tensor:
        if self.frames is not None:
            return self.frames
        return torch.arange(len(self.frame_patches), device=self.frame_patches.device)


def frames_of(rows: Sequence[Row], device: torch.device) -> tuple[list[str], Tensor]:
    """The keys of the rows' images, each once, and each row's place among those."""
    places = {key: n for n, key in enumerate(dict.fromkeys(row.image_key for row in rows))}
    return list(places), send([places[row.image_key] for row in rows], device)
