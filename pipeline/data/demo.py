"""The demo's three tasks: synthetic scenes of instruments on tissue, and questions about them."""

import csv
import math
import random
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw, ImageFilter

from logitbank.cache.files import holds_only, publishing, require_replaceable
from logitbank.pipeline.data.rows import UNLABELLED, Box

Colour = tuple[int, int, int]
SIZE = 256
CORNERS = {"left-top": (0, 0), "right-top": (1, 0), "left-bottom": (0, 1), "right-bottom": (1, 1)}
TOOL_COLOURS = {
    "grasper": (205, 210, 220),
    "scissors": (40, 90, 220),
    "hook": (20, 20, 25),
    "clipper": (240, 205, 40),
    "stapler": (40, 180, 90),
    "needle": (150, 60, 200),
}
# How far each jaw opens, in radians, and its length and width.
JAWS = {"grasper": (0.5, 32, 10), "scissors": (0.3, 44, 5), "clipper": (0.9, 22, 13)}


@dataclass(frozen=True)
class Domain:
    """What one task's scenes show. `tools` gives how often each appears, so that some are rare."""

    name: str
    organ: str
    tissue: Colour
    tools: dict[str, int]
    smoke: float = 0.0
    asks_count: bool = False


DOMAINS = (
    Domain("synthetic-kidney", "kidney", (165, 55, 55), {"grasper": 6, "scissors": 4, "hook": 1}),
    Domain("synthetic-liver", "liver", (105, 55, 30), {"grasper": 5, "clipper": 5, "hook": 1}, 0.2),
    Domain(
        "synthetic-bowel",
        "bowel",
        (235, 160, 150),
        {"stapler": 6, "scissors": 4, "needle": 1},
        asks_count=True,
    ),
)
# Each task's frames. Few have labels, as in life.
FRAMES = {"train": 24, "val": 5, "test": 40, UNLABELLED: 150}


def draw_demo(folder: Path) -> None:
    """Write the tasks under `folder`. They are the same every time."""
    require_replaceable(folder, "the demo", holds_only(folder, {domain.name for domain in DOMAINS}))
    with publishing(folder) as draft:
        for domain in DOMAINS:
            draw_task(draft / domain.name, domain, FRAMES)


def draw_task(folder: Path, domain: Domain, frames: dict[str, int]) -> None:
    (folder / "images").mkdir(parents=True)
    with (folder / "qa.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["image", "question", "answer", "split", "x1", "y1", "x2", "y2"])
        for split, count in frames.items():
            for n in range(count):
                chance = random.Random(f"{domain.name} {split} {n}")
                tools = _choose_tools(domain, chance)
                image = f"images/{split}-{n:03d}.png"
                scene, boxes = _scene(domain, tools, chance)
                scene.save(folder / image, compress_level=1)
                asked = [("", "", "")] if split == UNLABELLED else _questions(domain, tools, chance)
                table.writerows(
                    [image, question, answer, split, *boxes.get(tool, 4 * [""])]
                    for question, answer, tool in asked
                )


def _choose_tools(domain: Domain, chance: random.Random) -> dict[str, str]:
    """One or two tools, and the corner that each comes from."""
    drawn = chance.choices(list(domain.tools), list(domain.tools.values()), k=2)
    return dict(zip(drawn, chance.sample(list(CORNERS), 2), strict=True))


def _questions(
    domain: Domain, tools: dict[str, str], chance: random.Random
) -> list[tuple[str, str, str]]:
    """A scene's questions, each with its answer and the tool whose box goes with it, if any."""
    asked = chance.choice(list(domain.tools))
    pairs = [
        ("What organ is being operated on?", domain.organ, ""),
        (f"Is the {asked} being used?", "yes" if asked in tools else "no", ""),
    ]
    if domain.asks_count:
        pairs.append(("How many instruments are there?", str(len(tools)), ""))
    for tool, corner in tools.items():
        pairs.append((f"Which instrument is at the {corner}?", tool, tool))
        if not domain.asks_count:
            pairs.append((f"Where is the {tool}?", corner, tool))
    return pairs


def _scene(
    domain: Domain, tools: dict[str, str], chance: random.Random
) -> tuple[Image.Image, dict[str, Box]]:
    image = Image.new("RGB", (SIZE, SIZE), domain.tissue)
    pen = ImageDraw.Draw(image)
    for _ in range(40):
        shade = chance.uniform(0.75, 1.2)
        centre = chance.uniform(0, SIZE), chance.uniform(0, SIZE)
        pen.circle(centre, chance.uniform(10, 40), tuple(int(c * shade) for c in domain.tissue))
    image = image.filter(ImageFilter.GaussianBlur(7))
    pen = ImageDraw.Draw(image)
    boxes = {tool: _draw_tool(pen, tool, corner, chance) for tool, corner in tools.items()}
    return Image.blend(image, Image.new("RGB", image.size, "lightgrey"), domain.smoke), boxes


def _draw_tool(pen: ImageDraw.ImageDraw, tool: str, corner: str, chance: random.Random) -> Box:
    """Draw the tool, and return a box around its tip."""
    colour = TOOL_COLOURS[tool]
    base_x, base_y = (SIZE * side for side in CORNERS[corner])
    x, y = (abs(base - chance.uniform(0.22, 0.34) * SIZE) for base in (base_x, base_y))
    heading = math.atan2(y - base_y, x - base_x)
    pen.line([(base_x, base_y), (x, y)], colour, width=18)

    def jaw(turn: float, length: float, width: int) -> None:
        end = x + length * math.cos(heading + turn), y + length * math.sin(heading + turn)
        pen.line([(x, y), end], colour, width)

    if tool in ("hook", "needle"):
        start = math.degrees(heading)
        pen.arc((x - 20, y - 20, x + 20, y + 20), start - 120, start + 90, colour, 6)
    elif tool == "stapler":
        jaw(0, 36, 32)
    else:
        spread, length, width = JAWS[tool]
        jaw(spread, length, width)
        jaw(-spread, length, width)
    x, y = round(x + 14 * math.cos(heading)), round(y + 14 * math.sin(heading))
    return x - 30, y - 30, x + 30, y + 30
