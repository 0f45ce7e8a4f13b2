"""m2cai16-tool-locations, with questions filled in from its boxes."""

import random
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from logitbank.pipeline.importers.datasets.source import (
    Frame,
    Pair,
    Source,
    quadrant,
    split_by_video,
)
from logitbank.pipeline.importers.layout import by_name, find_images, find_some, parsing

TOOLS = ["grasper", "bipolar", "hook", "scissors", "clipper", "irrigator", "specimen bag"]
# The other five are in CholecT50 too, and would leak between the two tasks.
VIDEOS = ("v01", "v03", "v05", "v06", "v10")


def read(root: Path, chance: random.Random | None = None, test_video: str = "v10") -> Source:
    chance = chance or random.Random(1)
    ours = [path for path in find_images(root, "JPEGImages/*") if path.name.startswith(VIDEOS)]
    images, frames = by_name(ours), []
    for file in find_some(root, "Annotations/*.xml"):
        if file.name.startswith(VIDEOS):
            with parsing(file):
                pairs = _pairs(_tools_in(ElementTree.parse(file).getroot()), chance)
            # Its v01 is not CholecT50's VID01.
            video = f"m2cai16/{file.stem[:3]}"
            frames.append(Frame(file.stem, pairs, "", video, images.get(file.stem)))
    note = f"Only the videos {', '.join(VIDEOS)} are read: the others are in CholecT50 too."
    return Source(
        split_by_video(frames, f"m2cai16/{test_video}"),
        ours,
        [note],
        image_path="JPEGImages/{}.jpg".format,
    )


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


def _pairs(seen: list[tuple[str, list[float]]], chance: random.Random) -> list[Pair]:
    tools, places = Counter(tool for tool, _ in seen), Counter(quadrant(box) for _, box in seen)
    pairs = []
    for tool, box in seen:
        if tools[tool] == 1:
            pairs.append(Pair(f"Where is the {tool} located?", quadrant(box), box))
    for tool, box in seen:
        if places[quadrant(box)] == 1:
            pairs.append(Pair(f"What tool is at the {quadrant(box)}?", tool, box))
    for answer, choices in (("yes", sorted(tools)), ("no", [t for t in TOOLS if t not in tools])):
        if choices:
            pairs.append(Pair(f"Is the {chance.choice(choices)} being used?", answer))
    return pairs
