"""How often the comparison of images refuses a sound split, and how often it stops a leak.

usage: python benchmarks/likeness.py TASK...

Each task must be sound. Leaks are made from the videos of those that have some.
"""

import io
import random
import sys
from collections import Counter
from dataclasses import replace

from PIL import Image

from logitbank.cache.bank import Bank
from logitbank.pipeline.data.images.stills import open_image
from logitbank.pipeline.data.rows import UNLABELLED, Row, grouped
from logitbank.pipeline.data.splits.likeness import repeats, signature_of
from logitbank.pipeline.data.task import read_task

TRIALS = 100
SIZES = (20, 40, 70, 140)


def saved_again(row: Row) -> Row:
    """The row with a copy of its image, at half the size and as a JPEG of quality 60."""
    open_image(row.path).reduce(2).save(content := io.BytesIO(), "JPEG", quality=60)
    signature = signature_of(Image.open(content))
    return replace(row, image_key=f"copy{row.image_key}", signature=signature)


def some(rows: list[Row], count: int, chance: random.Random) -> list[Row]:
    return chance.sample(rows, min(count, len(rows)))


def stretch(frames: list[Row], count: int, chance: random.Random) -> list[Row]:
    start = chance.randint(0, max(0, len(frames) - count))
    return frames[start : start + count]


def ungrouped(rows: list[Row]) -> list[Row]:
    return [replace(row, group="") for row in rows]


def trials(folder: str) -> dict[str, float]:
    """By kind of trial, the share that is refused."""
    rows = read_task(folder, Bank()).with_unlabelled
    images = sorted({row.image_key: row for row in rows}.values(), key=lambda row: row.image)
    trained = [row for row in images if row.split in ("train", UNLABELLED)]
    tested = [row for row in images if row.split == "test"]
    chance, refused = random.Random(0), Counter[str]()
    copies = [saved_again(row) for row in some(trained, 100, chance)]
    videos = [v for name, v in grouped(images, lambda r: r.group).items() if name and len(v) > 100]
    for _ in range(TRIALS):
        part = some(trained, chance.choice([40, 100, 400, len(trained)]), chance)
        refused["sound part"] += bool(repeats(some(tested, chance.choice(SIZES), chance), part))
        refused["5 copies"] += bool(repeats(some(copies, 5, chance), trained))
        if not videos:
            continue
        video = chance.choice(videos)
        others = [row for row in images if row.group != video[0].group]
        refused["sound video"] += bool(repeats(video, others))
        for size in SIZES:
            frames = stretch(video, size, chance)
            refused[f"alternate of {size}"] += bool(repeats(frames[::2], others + frames[1::2]))
        # With no groups, and beside a sound test video that has twice as many frames.
        frames, sound = (
            stretch(video, 140, chance),
            chance.choice([v for v in videos if v != video]),
        )
        held_out = [*frames[::2], *stretch(sound, 140, chance)]
        rest = [row for row in others if row.group != sound[0].group] + frames[1::2]
        refused["alternate, diluted"] += bool(repeats(ungrouped(held_out), ungrouped(rest)))
        half = len(video) // 2
        refused["second half"] += bool(repeats(video[half:], others + video[:half]))
    shares = {kind: count / TRIALS for kind, count in refused.items()}
    return {"whole task": float(bool(repeats(tested, trained))), **shares}


if __name__ == "__main__":
    for task in sys.argv[1:]:
        print(task, *(f"  {kind}: {share:.0%}" for kind, share in trials(task).items()), sep="\n")
