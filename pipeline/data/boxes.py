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

    A row has none in a view that cuts its box off, or if its image was never opened.
    """
    boxes = np.full((len(rows), 4), np.nan, np.float32)
    for n, row in enumerate(rows):
        if fault := box_fault(row):
            raise LogitbankError(f"{row.folder}, {row.where if row.line else row.image}: {fault}.")
        if row.box and row.size:
            crop = drawn_view(row.size, row.image_key, view)[1] if view else (0, 0, *row.size)
            start, sides = np.array(crop[:2]), np.subtract(crop[2:], crop[:2])
            box = (row.box - np.tile(start, 2)) / np.tile(sides, 2)
            if (box[:2] < 1).all() and (box[2:] > 0).all():
                boxes[n] = box
    return boxes.clip(0, 1)


def box_fault(row: Row) -> str | None:
    """Why the row's box cannot be meant as pixels of its image, if it cannot."""
    if not (row.box and row.size):
        return None
    (x1, y1, x2, y2), (width, height) = row.box, row.size
    if max(row.box) <= 1 and any(corner % 1 for corner in row.box):
        return "the box is smaller than a pixel. Give boxes in pixels, not in shares"
    if x1 >= width or y1 >= height or x2 <= 0 or y2 <= 0:
        return (
            f"the box lies outside its {width} × {height} image. Give it in that image's pixels, "
            "or leave its cells empty if there is none"
        )
    return None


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
