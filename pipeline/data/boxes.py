"""Boxes: reading them from rows, and measuring their overlap.

A box is its corners x1, y1, x2, y2, in shares of the image's width and height.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.images.stills import drawn_view
from logitbank.pipeline.data.rows import Row, grouped

# Rows × 4, with NaN where a row has no box.
Boxes = NDArray[np.float32]
# The measures take NumPy's arrays and PyTorch's tensors alike, so training and scoring share them.
Array = TypeVar("Array", bound=Any)
TINY = 1e-9


def boxes_of(rows: Sequence[Row], view: int = 0) -> Boxes:
    """The rows' boxes, in their images or in the augmented view with this number.

    A row whose image was never opened, as in a task without images, has none.
    """
    boxes = np.full((len(rows), 4), np.nan, np.float32)
    for n, row in enumerate(rows):
        if not (row.box and row.size):
            continue
        if max(row.box) <= 1 and any(corner % 1 for corner in row.box):
            raise _misread(row, "is smaller than a pixel. Give boxes in pixels, not in shares")
        if row.box[0] >= row.size[0] or row.box[1] >= row.size[1]:
            size = "{} × {}".format(*row.size)
            raise _misread(row, f"lies outside its {size} image. Give it in that image's pixels")
        crop = drawn_view(row.size, row.image_key, view)[1] if view else (0, 0, *row.size)
        left, top, right, bottom = crop
        boxes[n] = np.subtract(row.box, 2 * [left, top]) / np.array(
            2 * [right - left, bottom - top]
        )
    return boxes.clip(0, 1)


def has_box(boxes: Boxes) -> NDArray[np.bool_]:
    return ~np.isnan(boxes[:, 0])


def iou(first: Array, second: Array) -> Array:
    overlap, union = _overlap_and_union(first, second)
    return overlap / union


def giou(first: Array, second: Array) -> Array:
    overlap, union = _overlap_and_union(first, second)
    hull = first[..., 2:].clip(min=second[..., 2:]) - first[..., :2].clip(max=second[..., :2])
    hull = hull.prod(-1).clip(min=TINY)
    return overlap / union - (hull - union) / hull


def plus_one_iou(first: Array, second: Array) -> Array:
    """What the published code calls IoU. It gives disjoint boxes up to 1, so it is not one."""
    overlap = (_shared_sides(first, second) + 1).prod(-1)
    union = (_sides(first) + 1).prod(-1) + (_sides(second) + 1).prod(-1) - overlap
    return overlap / union.clip(min=1)


def box_scores(truth: Boxes, predicted: Boxes) -> dict[str, float | None]:
    """The mean IoU, true and as published, over the rows that have a true box."""
    known = has_box(truth)
    return {
        name: float(measure(truth[known], predicted[known]).mean()) if known.any() else None
        for name, measure in (("miou", iou), ("plus_one_iou", plus_one_iou))
    }


def question_only_boxes(training: Sequence[Row], boxes: Boxes, held_out: Sequence[Row]) -> Boxes:
    """The floor: each question's median training box."""
    asked = grouped(np.flatnonzero(has_box(boxes)).tolist(), lambda n: training[n].question)
    medians = {question: np.median(boxes[places], axis=0) for question, places in asked.items()}
    otherwise = np.nanmedian(boxes, axis=0)
    return np.array([medians.get(row.question, otherwise) for row in held_out], np.float32)


def _sides(boxes: Array) -> Array:
    return boxes[..., 2:] - boxes[..., :2]


def _shared_sides(first: Array, second: Array) -> Array:
    return first[..., 2:].clip(max=second[..., 2:]) - first[..., :2].clip(min=second[..., :2])


def _overlap_and_union(first: Array, second: Array) -> tuple[Array, Array]:
    overlap = _shared_sides(first, second).clip(min=0).prod(-1)
    return overlap, (_sides(first).prod(-1) + _sides(second).prod(-1) - overlap).clip(min=TINY)


def _misread(row: Row, how: str) -> LogitbankError:
    where = row.where if row.line else row.image
    return LogitbankError(f"{row.folder}, {where}: the box {how}.")
