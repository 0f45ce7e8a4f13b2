"""Draw the four-task benchmark stream from its published sources.

SOURCES holds the downloads, unpacked into m2cai16/, cholect50/, kvasir-seg/ and vqa-med-2019/.
"""

import argparse
import random
import tempfile
from collections import Counter
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from PIL.Image import Resampling

from logitbank.pipeline.data.images.stills import open_image
from logitbank.pipeline.data.rows import UNLABELLED
from logitbank.pipeline.importers.datasets import box_sets
from logitbank.pipeline.importers.datasets.assembly import assemble
from logitbank.pipeline.importers.datasets.radiology import read_vqa_med
from logitbank.pipeline.importers.datasets.source import Frame, Pair, Source

NAMES = ["1-tools", "2-actions", "3-polyps", "4-radiology"]
FRAMES = {"train": 360, "val": 50, "test": 140}
UNLABELLED_FRAMES = 720
LONG_SIDE = 320


def radiology(source: Source) -> Source:
    """VQA-Med cut to every other image and the common answers, with its `val` set as the test."""
    closed = [
        replace(frame, pairs=[p for p in frame.pairs if p.columns["type"] != "abnormality"])
        for frame in source.frames
    ]
    train, test = ([f for f in closed if f.split == split] for split in ("train", "val"))
    counts = Counter(pair.answer for frame in train for pair in frame.pairs)
    parts = {"train": train[::2][:-200], "val": train[::2][-200:], "test": test[::2]}
    frames = [
        replace(frame, split=split, pairs=[p for p in frame.pairs if counts[p.answer] >= 40])
        for split, part in parts.items()
        for frame in part
    ]
    return replace(source, frames=frames)


def unlabelled(source: Source, drawn: list[Frame]) -> list[Frame]:
    """More frames of the training part, without their questions and answers."""
    used = {frame.name for frame in drawn}
    rest = [frame for frame in source.frames if frame.split == "train" and frame.name not in used]
    # A generator of its own, so that the labelled rows are the same with and without these.
    sample = random.Random(0).sample(rest, min(UNLABELLED_FRAMES, len(rest)))
    return [replace(frame, split=UNLABELLED, pairs=[Pair("", "")]) for frame in sample]


def shrunk(frame: Frame, folder: Path) -> Frame:
    """The frame with a small JPEG of its image, which is saved in `folder`."""
    if not frame.image:
        return frame
    image, file = open_image(frame.image), folder / f"{frame.name}.jpg"
    image.thumbnail((LONG_SIDE, LONG_SIDE), Resampling.LANCZOS)
    image.save(file, quality=80, optimize=True)
    return replace(frame, image=file)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--unlabelled", action="store_true", help="Add frames without answers.")
    options, chance = parser.parse_args(arguments), random.Random(1)
    sources = [
        box_sets.read_m2cai16(options.sources / "m2cai16", chance),
        box_sets.read_cholect50(options.sources / "cholect50"),
        box_sets.read_kvasir_seg(options.sources / "kvasir-seg"),
        radiology(read_vqa_med(options.sources / "vqa-med-2019")),
    ]
    for name, source in zip(NAMES, sources, strict=True):
        drawn = []
        for split, count in FRAMES.items():
            frames = [frame for frame in source.frames if frame.split == split and frame.pairs]
            drawn += sorted(chance.sample(frames, min(count, len(frames))), key=attrgetter("name"))
        if options.unlabelled:
            drawn += unlabelled(source, drawn)
        with tempfile.TemporaryDirectory() as scratch:
            small = [shrunk(frame, Path(scratch)) for frame in drawn]
            summary, *_ = assemble(Source(small, []), name, options.out / name)
        print(f"{name}: {summary}")


if __name__ == "__main__":
    main()
