"""Where a student looks: the box that its attention covers, and the loss by which boxes guide it.

Attention is a share for each patch of a square grid, row by row. Boxes are as in data/boxes.py.
"""

import math
from dataclasses import dataclass, field
from typing import Self

import torch
from PIL import Image
from torch import Tensor

from logitbank.cache.values import Values
from logitbank.pipeline.data.boxes import giou
from logitbank.pipeline.data.images.pictures import PREDICTED, TRUE, with_attention, with_boxes
from logitbank.pipeline.data.rows import Box

# Keeps the loss finite where every patch of a small box has been dropped.
LEAST_INSIDE = 1e-4
# Added to a box's sides, so that one which is only a point or a line still has a patch.
LEAST_SIDE = 1e-4


@dataclass(frozen=True, eq=False)
class Look:
    """Where a student looked in an image, for one question."""

    box: tuple[int, ...]  # x1, y1, x2, y2, in the image's pixels
    attention: Values = field(repr=False)  # rows × columns of shares, which add up to 1
    image: Image.Image = field(repr=False)

    @classmethod
    def of(cls, attention: Tensor, image: Image.Image) -> Self:
        shares, side = box_of(attention[None])[0].clamp(0, 1).tolist(), math.isqrt(len(attention))
        box = tuple(
            round(share * length) for share, length in zip(shares, 2 * image.size, strict=True)
        )
        return cls(box, attention.view(side, side).cpu().numpy(), image)

    def picture(self, true_box: Box | None = None) -> Image.Image:
        """The image, dimmed where the student did not look, with its box and any true one."""
        boxes = [(true_box, TRUE, "")] if true_box else []
        shown = with_attention(self.image, self.attention)
        return with_boxes(shown, [*boxes, (self.box, PREDICTED, "")])


def box_of(attention: Tensor) -> Tensor:
    """Rows × 4, from rows × patches: the box that has the attention's centre and spread.

    So attention that lies evenly on a rectangle of patches gives that rectangle.
    """
    centres, side = _centres(attention)
    middle = attention @ centres
    variance = (attention[..., None] * (centres - middle[:, None]).square()).sum(1)
    # An even spread over a length L has the variance L² / 12, and each patch has a length too.
    half = (3 * variance + 0.25 / side**2).sqrt()
    return torch.cat([middle - half, middle + half], dim=1)


def box_losses(attention: Tensor, boxes: Tensor) -> Tensor:
    """Each row's loss, from rows × heads × patches of attention. A row with no box has 0.

    Each head is to look inside the box, and the heads together are to fill it.
    """
    has_box, boxes = ~boxes[:, 0].isnan(), boxes.nan_to_num()
    inside = (attention * _cover(attention, boxes)[:, None]).sum(2)
    found = box_of(attention.mean(1))
    misfit = 1 - giou(found, boxes) + (found - boxes).abs().sum(1)
    return has_box * (misfit - (inside + LEAST_INSIDE).log().mean(1))


def _cover(attention: Tensor, boxes: Tensor) -> Tensor:
    """Rows × patches: how much of each patch is in the box, where the most covered has 1."""
    centres, side = _centres(attention)
    ends = (centres + 0.5 / side).minimum(boxes[:, None, 2:])
    starts = (centres - 0.5 / side).maximum(boxes[:, None, :2])
    areas = (ends - starts + LEAST_SIDE).clamp(min=0).prod(2)
    return areas / areas.amax(1, keepdim=True)


def _centres(attention: Tensor) -> tuple[Tensor, int]:
    """Each patch's x and y, and the number of patches along a side."""
    side = math.isqrt(attention.shape[-1])
    places = torch.arange(side**2, device=attention.device)
    return (torch.stack([places % side, places // side], dim=1) + 0.5) / side, side
