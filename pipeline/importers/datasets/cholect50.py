"""CholecT50's challenge validation set, with questions filled in from its triplets and boxes."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from logitbank.pipeline.data.text import read_text
from logitbank.pipeline.importers.datasets.source import (
    Frame,
    Pair,
    Source,
    quadrant,
    split_by_video,
)
from logitbank.pipeline.importers.layout import by_name, find_images, find_some, parsing

# Places in an annotation's row.
INSTRUMENT, BOX, VERB, TARGET, PHASE = 1, slice(3, 7), 7, 8, 14


def read(root: Path, test_video: str = "VID68") -> Source:
    found = find_images(root, "videos/VID*/*")
    images = by_name(found, lambda path: f"{path.parent.name}_{path.stem}")
    frames = []
    for file in find_some(root, "labels/VID*.json"):
        with parsing(file):
            labels = json.loads(read_text(file))
            for number in sorted(labels["annotations"], key=int):
                name = f"{file.stem}_{int(number):06d}"
                pairs = _pairs(labels["annotations"][number], labels["categories"])
                frames.append(Frame(name, pairs, "", file.stem, images.get(name)))
    return Source(split_by_video(frames, test_video), found, image_path=_image_path)


def _image_path(frame: str) -> str:
    return f"videos/{frame.replace('_', '/')}.png"


def _pairs(rows: list[list[float]], categories: dict[str, Any]) -> list[Pair]:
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
                pairs.append(Pair(f"Where is the {tool} located?", quadrant(box), box))
            if (target := word("target", row[TARGET])) != "null target":
                pairs.append(Pair(f"What is the {tool} acting on?", target, box))
    if rows:
        pairs.append(Pair("What is the surgical phase?", word("phase", rows[0][PHASE])))
    return pairs
