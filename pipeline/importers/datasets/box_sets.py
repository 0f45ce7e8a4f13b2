"""Surgical sets with boxes and no questions, whose questions are filled in from templates."""

import json
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from logitbank.pipeline.data.rows import grouped
from logitbank.pipeline.data.splits.draw import drawn_split
from logitbank.pipeline.data.text import read_text
from logitbank.pipeline.importers.datasets.source import Frame, Pair, Source
from logitbank.pipeline.importers.layout import (
    by_name,
    find,
    find_images,
    find_one,
    find_some,
    parsing,
)

M2CAI_TOOLS = ["grasper", "bipolar", "hook", "scissors", "clipper", "irrigator", "specimen bag"]
# Its other five videos are in CholecT50 too, and would leak between the two tasks.
M2CAI_VIDEOS = ("v01", "v03", "v05", "v06", "v10")
# Places in a row of CholecT50's annotations.
INSTRUMENT, BOX, VERB, TARGET, PHASE = 1, slice(3, 7), 7, 8, 14
KVASIR_VALIDATION_IMAGES = 100


def read_m2cai16(root: Path, chance: random.Random | None = None) -> Source:
    """m2cai16-tool-locations, with questions about which tools are where."""
    chance = chance or random.Random(1)
    ours = [
        path for path in find_images(root, "JPEGImages/*") if path.name.startswith(M2CAI_VIDEOS)
    ]
    images, frames = by_name(ours), []
    for file in find_some(root, "Annotations/*.xml"):
        if file.name.startswith(M2CAI_VIDEOS):
            with parsing(file):
                pairs = _m2cai_pairs(_tools_in(ElementTree.parse(file).getroot()), chance)
            # Its v01 is not CholecT50's VID01.
            video = f"m2cai16/{file.stem[:3]}"
            frames.append(Frame(file.stem, pairs, "", video, images.get(file.stem)))
    note = f"Only the videos {', '.join(M2CAI_VIDEOS)} are read: the others are in CholecT50 too."
    frames = _split_by_video(frames, test_video="m2cai16/v10")
    return Source(frames, ours, [note], image_path="JPEGImages/{}.jpg".format)


def _tools_in(tree: ElementTree.Element) -> list[tuple[str, list[float]]]:
    size = [float(tree.findtext(f"size/{side}", "")) for side in ("width", "height")] * 2
    corners = list(zip(("xmin", "ymin", "xmax", "ymax"), size, strict=True))
    return [
        (
            item.findtext("name", "").lower().replace("specimenbag", "specimen bag"),
            [float(item.findtext(f"bndbox/{corner}", "")) / side for corner, side in corners],
        )
        for item in tree.findall("object")
    ]


def _m2cai_pairs(seen: list[tuple[str, list[float]]], chance: random.Random) -> list[Pair]:
    tools, places = Counter(tool for tool, _ in seen), Counter(_quadrant(box) for _, box in seen)
    pairs = []
    for tool, box in seen:
        if tools[tool] == 1:
            pairs.append(Pair(f"Where is the {tool} located?", _quadrant(box), box))
    for tool, box in seen:
        if places[_quadrant(box)] == 1:
            pairs.append(Pair(f"What tool is at the {_quadrant(box)}?", tool, box))
    for answer, choices in (
        ("yes", sorted(tools)),
        ("no", [t for t in M2CAI_TOOLS if t not in tools]),
    ):
        if choices:
            pairs.append(Pair(f"Is the {chance.choice(choices)} being used?", answer))
    return pairs


def read_cholect50(root: Path) -> Source:
    """CholecT50's challenge validation set, with questions from its triplets and boxes."""
    found = find_images(root, "videos/VID*/*")
    images = by_name(found, lambda path: f"{path.parent.name}_{path.stem}")
    frames = []
    for file in find_some(root, "labels/VID*.json"):
        with parsing(file):
            labels = json.loads(read_text(file))
            for number in sorted(labels["annotations"], key=int):
                name = f"{file.stem}_{int(number):06d}"
                pairs = _cholect50_pairs(labels["annotations"][number], labels["categories"])
                frames.append(Frame(name, pairs, "", file.stem, images.get(name)))
    frames = _split_by_video(frames, test_video="VID68")
    return Source(frames, found, image_path=_cholect50_image_path)


def _cholect50_image_path(frame: str) -> str:
    return f"videos/{frame.replace('_', '/')}.png"


def _cholect50_pairs(rows: list[list[float]], categories: dict[str, Any]) -> list[Pair]:
    def word(kind: str, index: float) -> str:
        text = categories[kind][str(int(index))].replace("carlot", "calot")
        return text.replace("null_verb", "idle").replace("_", " ").replace("-", " ")

    rows = [row for row in rows if row[INSTRUMENT] >= 0]
    counts = Counter(row[INSTRUMENT] for row in rows)
    pairs = []
    for row in rows:
        if counts[row[INSTRUMENT]] == 1:
            tool = word("instrument", row[INSTRUMENT])
            x, y, width, height = row[BOX]
            # Outside the validation set a box is -1 throughout.
            box = [x, y, x + width, y + height] if width >= 0 else None
            pairs.append(Pair(f"What is the state of the {tool}?", word("verb", row[VERB]), box))
            if box:
                pairs.append(Pair(f"Where is the {tool} located?", _quadrant(box), box))
            if (target := word("target", row[TARGET])) != "null target":
                pairs.append(Pair(f"What is the {tool} acting on?", target, box))
    if rows:
        pairs.append(Pair("What is the surgical phase?", word("phase", rows[0][PHASE])))
    return pairs


def read_kvasir_seg(root: Path) -> Source:
    """Kvasir-SEG. Its published `val` list tests, and the end of its `train` list validates."""
    boxes = find_one(root, "k*_bboxes.json")
    images = by_name(find_images(root, "images/*"))
    train, test = _listed(root, "train.txt"), _listed(root, "val.txt")
    first_val = len(train) - min(KVASIR_VALIDATION_IMAGES, len(train) // 8)
    splits = {name: "train" if n < first_val else "val" for n, name in enumerate(train)}
    splits |= dict.fromkeys(test, "test")
    notes = [] if splits else ["No train.txt and val.txt were found, so the split is drawn."]
    with parsing(boxes):
        records = json.loads(read_text(boxes))
        frames = [
            Frame(name, _kvasir_pairs(records[name]), split, name, images.get(name))
            for name, split in (splits or {name: drawn_split(name) for name in records}).items()
        ]
    return Source(frames, list(images.values()), notes, image_path="images/{}.jpg".format)


def _listed(root: Path, name: str) -> list[str]:
    return read_text(find_one(root, name)).split() if find(root, name) else []


def _kvasir_pairs(record: dict[str, Any]) -> list[Pair]:
    width, height = record["width"], record["height"]
    sides = {"xmin": width, "ymin": height, "xmax": width, "ymax": height}
    boxes = [[found[corner] / side for corner, side in sides.items()] for found in record["bbox"]]
    pairs = [Pair("Is there more than one polyp?", "yes" if len(boxes) > 1 else "no")]
    if len(boxes) == 1:
        (box,) = boxes
        area = (box[2] - box[0]) * (box[3] - box[1])
        size = "small" if area < 0.1 else "medium" if area < 0.25 else "large"
        pairs.append(Pair("Where is the polyp located?", _quadrant(box), box))
        pairs.append(Pair("How large is the polyp?", size, box))
    return pairs


def _quadrant(box: Sequence[float]) -> str:
    x, y = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
    return f"{'left' if x < 0.5 else 'right'}-{'top' if y < 0.5 else 'bottom'}"


def _split_by_video(frames: Sequence[Frame], test_video: str) -> list[Frame]:
    """The frames with splits: one video tests, and the last eighth of each other validates."""
    split = []
    for video, of_video in sorted(grouped(frames, lambda frame: frame.group).items()):
        for n, frame in enumerate(of_video):
            name = "train" if n < len(of_video) * 7 // 8 else "val"
            split.append(replace(frame, split="test" if video == test_video else name))
    return split
