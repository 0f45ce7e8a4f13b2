"""SSG-VQA: a text file of questions for each frame of CholecT45, made from scene graphs."""

from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.tables.cells import TYPE
from logitbank.pipeline.data.text import read_lines
from logitbank.pipeline.importers.datasets.source import Frame, Pair, Source
from logitbank.pipeline.importers.layout import (
    by_name,
    find_images,
    find_some,
    number_in,
    parsing,
)

SPLITS = dict.fromkeys((2, 22, 43, 60, 74), "test") | dict.fromkeys((1, 18, 31, 35, 48), "val")
# These list all the anatomy and all the tools in view, and the authors' loader skips them.
LISTING_LINES = 2
NOTE = "Left out, as published: the first two lines of each file, which list what is in view."


def read(root: Path) -> Source:
    files = by_name(find_some(root, "qa_txt/VID*/*.txt", "VID*/*.txt"), _frame_name)
    found = find_images(root, "VID*/*")
    images = by_name([path for path in found if path.stem.isdecimal()], _frame_name)
    frames = []
    for name, file in sorted(files.items()):
        pairs = [_pair(file, *line) for line in read_lines(file)[LISTING_LINES:]]
        # The videos have CholecT50's names, so that a task of either set knows the other's.
        split, video = SPLITS.get(number_in(file.parent), "train"), name.partition("/")[0]
        frames.append(Frame(name, pairs, split, video, images.get(name)))
    return Source(frames, found, [NOTE], image_path="{}.png".format)


def _frame_name(path: Path) -> str:
    """The questions of the image 000005.png are in 5.txt."""
    with parsing(path):
        return f"VID{number_in(path.parent):02d}/{int(path.stem):06d}"


def _pair(file: Path, number: int, line: str) -> Pair:
    """After the answer may come a point, or else the question's template, type and relation."""
    question, answer, *more = (part.strip() for part in f"{line}|".split("|"))
    if not (question and answer):
        raise LogitbankError(f"{file}, line {number}, needs a question, '|' and an answer.")
    template, kind = more[:2] if any(more[1:]) else ("", "")
    return Pair(question, answer, columns={TYPE: kind, "template": template.removesuffix(".json")})
