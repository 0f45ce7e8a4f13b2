"""Whether held-out images repeat others, as copies of them or as frames of the same video.

Names can be changed and files saved again, so this goes by the pictures alone. The thresholds
are measured by benchmarks/likeness.py.
"""

import base64
import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image, Resampling

from logitbank.pipeline.data.rows import Item, Row, grouped, pieces

Pair = tuple[Row, Row]

# Raise it with any change to a signature, so that remembered ones are made again.
SIGNATURE_VERSION = 1
GRID, PIXELS_A_CELL = 16, 4
SIGNS = 2 * 2 * GRID * (GRID - 2)  # two channels, each along two directions
FLAT, BLACK = 0.25, 16  # in levels of 255

# Two signatures' agreement is the count of equal signs, less that of opposite ones. Its cosine
# tells a copy, or a frame in which little has moved.
COPY_COSINE, ALIKE_COSINE = 0.85, 0.6
# The cosine leaves out what an image shares with most others, such as an endoscope's outline. More
# than this is no outline, but the scene of a video in which little moves.
MOST_SHARED = 0.4 * SIGNS
# A picture that is mostly flat has too few signs for a cosine to mean much.
FEWEST_SIGNS = SIGNS / 4
# Where more has moved, the closest image leads the 7th closest. It must do so by this many signs,
# and by this many times the usual gap from the 7th to the 19th.
NEAR_RANK, FAR_RANK = 7, 19
LEAD_SIGNS, LEAD_GAPS = 0.12 * SIGNS, 3

# Sound data sets have look-alikes too, such as two slices of one scan: up to 8% of their images.
CHANCE_SHARE = 0.1
FEWEST_ALIKE = 3
# A copy is so much rarer by chance that it counts as this many look-alikes.
COPY_WEIGHT = 3
# A smaller group is judged only with the rest of its split, as one of many would fail by chance.
SMALLEST_GROUP = 10
MOST_LOOKED_UP = 1000


def signature_of(image: Image) -> str:
    """Which way brightness and redness curve, at each cell of a coarse grid, in 300 characters.

    Rescaling, compression, black bars and a change of exposure leave these signs much as they are.
    """
    side = GRID * PIXELS_A_CELL
    small = image.resize((4 * side, 4 * side), Resampling.BOX)
    pixels = np.asarray(small.resize((side, side), Resampling.BOX, _within_bars(small)), np.float64)
    cells = pixels.reshape(GRID, PIXELS_A_CELL, GRID, PIXELS_A_CELL, 3).mean(axis=(1, 3))
    channels = np.stack([cells.mean(axis=2), cells[..., 0] - cells[..., 1]])
    curvature = np.concatenate([np.diff(channels, 2, axis).ravel() for axis in (1, 2)])
    return base64.b64encode(np.packbits([curvature > FLAT, curvature < -FLAT]).tobytes()).decode()


def repeats(held_out: Sequence[Row], others: Sequence[Row]) -> list[Pair]:
    """Each held-out image with one of the others that it repeats, unless chance explains them.

    It looks both ways, as a short clip repeats few held-out images though most of its frames do.
    """
    held_out, others = _images(held_out), _images(others)
    backward = [(row, other) for other, row in _found_in(others, held_out)]
    pairs = [*backward, *_found_in(held_out, others)]
    return list({row.image_key: (row, other) for row, other in pairs}.values())


def evenly_sampled(items: Sequence[Item], most: int) -> Sequence[Item]:
    return items[:: math.ceil(len(items) / most) or 1]


def _within_bars(image: Image) -> tuple[int, int, int, int]:
    """The box that is left when equal black bars are taken from opposite sides."""
    width, height = image.size
    lit = image.convert("L").point(lambda level: level > BLACK).getbbox()
    left, top, right, bottom = lit or (0, 0, width, height)
    x, y = min(left, width - right), min(top, height - bottom)
    return x, y, width - x, height - y


def _images(rows: Sequence[Row]) -> list[Row]:
    """One row for each image, with a group's images together, so that a sample has every video."""
    images = {row.image_key: row for row in reversed(rows) if row.signature}
    return sorted(images.values(), key=lambda row: (row.group, row.image_key))


def _found_in(images: Sequence[Row], others: Sequence[Row]) -> list[Pair]:
    """The images that look like one of the others, where that is too common to be chance."""
    if not (images and others):
        return []
    sample = evenly_sampled(images, MOST_LOOKED_UP)
    closest, weights = _closest(*(tuple(r.signature for r in rows) for rows in (sample, others)))
    groups = grouped(range(len(sample)), lambda n: sample[n].group)
    parts = [list(range(len(sample))), *(g for g in groups.values() if len(g) >= SMALLEST_GROUP)]
    found = {n for part in parts if _is_beyond_chance(weights[part]) for n in part if weights[n]}
    return [(sample[n], others[closest[n]]) for n in sorted(found)]


def _is_beyond_chance(weights: NDArray[np.int_]) -> bool:
    """Whether these images have too many look-alikes. The square root allows for sampling noise."""
    count = len(weights)
    return bool(weights.sum() >= max(FEWEST_ALIKE, CHANCE_SHARE * count + math.sqrt(count)))


@lru_cache(maxsize=256)
def _closest(
    signatures: tuple[str, ...], others: tuple[str, ...]
) -> tuple[NDArray[np.int_], NDArray[np.int_]]:
    """For each signature, the closest of the others, and a weight: 0 if the two are unlike."""
    signs = _signs(signatures)
    blocks = [(signs @ _signs(block).T).astype(np.int16) for block in pieces(others, 4096)]
    agreements = np.hstack(blocks)
    closest, best = agreements.argmax(axis=1), agreements.max(axis=1)
    counts = np.abs(signs).sum(axis=1) * np.abs(_signs([others[n] for n in closest])).sum(axis=1)
    shared = np.quantile(agreements[:, evenly_sampled(range(len(others)), 200)], 0.25, axis=1)
    shared = shared.clip(0, MOST_SHARED)
    cosine = (best - shared) / np.maximum(np.sqrt(counts) - shared, FEWEST_SIGNS)
    is_alike = (cosine >= ALIKE_COSINE) | _stands_out(agreements)
    return closest, np.where(cosine >= COPY_COSINE, COPY_WEIGHT, is_alike)


def _stands_out(agreements: NDArray[np.int16]) -> NDArray[np.bool_]:
    """For each row, whether its greatest agreement is far ahead of the others.

    A lead discounts what many images share, such as an endoscope's outline or a skull's. The gap
    tells how much these images differ by chance, which is more for plain ones.
    """
    if agreements.shape[1] < FAR_RANK:
        return np.zeros(len(agreements), bool)
    ranks = [-1, -NEAR_RANK, -FAR_RANK]
    best, near, far = np.partition(agreements, ranks, axis=1)[:, ranks].T
    return np.asarray(best - near >= max(LEAD_SIGNS, LEAD_GAPS * float(np.median(near - far))))


def _signs(signatures: Sequence[str]) -> NDArray[np.float32]:
    """Images × SIGNS, of 1, 0 and −1."""
    packed = np.frombuffer(b"".join(map(base64.b64decode, signatures)), np.uint8)
    bits = np.unpackbits(packed).reshape(-1, 2, SIGNS)
    return np.subtract(bits[:, 0], bits[:, 1], dtype=np.float32)
