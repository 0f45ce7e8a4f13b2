"""Kvasir-SEG, with questions filled in from its boxes."""

import json
from pathlib import Path
from typing import Any

from logitbank.pipeline.data.splits.draw import drawn_split
from logitbank.pipeline.data.text import read_text
from logitbank.pipeline.importers.datasets.source import Frame, Pair, Source, quadrant
from logitbank.pipeline.importers.layout import (
    by_name,
    find,
    find_images,
    find_one,
    parsing,
)

VALIDATION_IMAGES = 100


def read(root: Path) -> Source:
    """The published `val` list tests, and the end of the `train` list validates."""
    boxes = find_one(root, "k*_bboxes.json")
    images = by_name(find_images(root, "images/*"))
    train, test = _listed(root, "train.txt"), _listed(root, "val.txt")
    first_val = len(train) - min(VALIDATION_IMAGES, len(train) // 8)
    splits = {name: "train" if n < first_val else "val" for n, name in enumerate(train)}
    splits |= dict.fromkeys(test, "test")
    notes = [] if splits else ["No train.txt and val.txt were found, so the split is drawn."]
    with parsing(boxes):
        records = json.loads(read_text(boxes))
        frames = [
            Frame(name, _pairs(records[name]), split, name, images.get(name))
            for name, split in (splits or {name: drawn_split(name) for name in records}).items()
        ]
    return Source(frames, list(images.values()), notes, image_path="images/{}.jpg".format)


def _listed(root: Path, name: str) -> list[str]:
    return read_text(find_one(root, name)).split() if find(root, name) else []


def _pairs(record: dict[str, Any]) -> list[Pair]:
    width, height = record["width"], record["height"]
    sides = {"xmin": width, "ymin": height, "xmax": width, "ymax": height}
    boxes = [[found[corner] / side for corner, side in sides.items()] for found in record["bbox"]]
    pairs = [Pair("Is there more than one polyp?", "yes" if len(boxes) > 1 else "no")]
    if len(boxes) == 1:
        (box,) = boxes
        area = (box[2] - box[0]) * (box[3] - box[1])
        size = "small" if area < 0.1 else "medium" if area < 0.25 else "large"
        pairs.append(Pair("Where is the polyp located?", quadrant(box), box))
        pairs.append(Pair("How large is the polyp?", size, box))
    return pairs
