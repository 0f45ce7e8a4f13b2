"""Boxes: reading them from rows, measuring their overlap, and drawing them on an image.

A box is its corners x1, y1, x2, y2, in shares of the image's width and height.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import publishing, require_replaceable
from logitbank.pipeline.data.images.stills import load_image
from logitbank.pipeline.data.rows import Row, grouped

# Rows × 4, with NaN where a row has no box.
Boxes = NDArray[np.float32]
# The measures take NumPy's arrays and PyTorch's tensors alike, so training and scoring share them.
Array = TypeVar("Array", bound=Any)
TINY = 1e-9
# Neither colour occurs in tissue, and they stay apart in colour blindness.
TRUE, PREDICTED = "#ffe100", "#00d5ff"
PICTURE_MARK = ("Software", "logitbank ask")


def boxes_of(rows: Sequence[Row]) -> Boxes:
    sizes: dict[str, tuple[int, int]] = {}
    boxes = np.full((len(rows), 4), np.nan, np.float32)
    for n, row in enumerate(rows):
        if row.box:
            if row.image_key not in sizes:
                sizes[row.image_key] = load_image(row).size
            boxes[n] = np.divide(row.box, 2 * sizes[row.image_key])
            if max(row.box) <= 1 and any(corner % 1 for corner in row.box):
                raise _misread(row, "is smaller than a pixel. Give boxes in pixels, not in shares")
            if (boxes[n, :2] >= 1).any():
                size = "{} × {}".format(*sizes[row.image_key])
                raise _misread(
                    row, f"lies outside its {size} image. Give it in that image's pixels"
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
    return LogitbankError(f"{row.folder}, line {row.line}: the box {how}.")


def with_boxes(
    image: Image.Image, boxes: Iterable[tuple[Sequence[float], str, str]]
) -> Image.Image:
    """A copy of the image with the boxes drawn, each given in pixels with a colour and a label."""
    picture, line = image.copy(), max(2, max(image.size) // 200)
    pen = ImageDraw.Draw(picture)
    for box, colour, label in boxes:
        pen.rectangle(list(box), outline=colour, width=line)
        place = box[0] + 2 * line, box[1] + line
        pen.text(place, label, colour, font_size=6 * line, stroke_width=1, stroke_fill="black")
    return picture


def require_room_for_picture(path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise LogitbankError(f"The picture is a PNG file, so {path} must end in .png.")
    is_ours = False
    with suppress(OSError), Image.open(path) as earlier:
        is_ours = earlier.info.get(PICTURE_MARK[0]) == PICTURE_MARK[1]
    require_replaceable(path, "a picture that `ask` drew", is_ours)


def save_picture(picture: Image.Image, path: Path) -> None:
    require_room_for_picture(path)
    mark = PngInfo()
    mark.add_text(*PICTURE_MARK)
    with publishing(path) as draft:
        picture.save(draft, "PNG", pnginfo=mark)
