"""Whether images look like frames of one video."""

import math
from bisect import bisect
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling

from logitbank.cache.errors import DamageError, LogitbankError
from logitbank.cache.files import read_sealed, write_sealed
from logitbank.cache.keys import digest
from logitbank.pipeline.data.images import open_image
from logitbank.pipeline.data.rows import Item, Row, in_split

Pair = tuple[Row, Row]
FORMAT_VERSION = 1
# Raise it with any change to the verdicts, so that remembered ones are not used.
VERSION = 1
THUMBNAIL = (16, 16)
PAIRS_SAMPLED = 100
FEWEST_PAIRS = 3
# Near-duplicates, by correlation and in levels of 255.
SAME_CORRELATION, SAME_LEVELS = 0.98, 6.0
# An unrelated image is closer than half of the others, and a video's next frame than most.
CLOSER_THAN, STANDARD_ERRORS, LEAST_CORRELATION = 0.68, 3.5, 0.5
TEST_SAMPLED, TRAINING_SAMPLED = 200, 1500
# Measured on 550 images: about 40% of the test frames of videos that are trained on have edges
# that correlate so well with a training frame's, and 2% of unrelated images or other videos do.
SAME_EDGES, REPEATED_SHARE = 0.5, 0.12
# With one image to compare, not the best of many, less tells: two videos all but never reach it.
NEXT_EDGES, CONTINUED_SHARE = 0.3, 0.15


class Likeness:
    """Verdicts are kept in `memo`, so that reading a task again opens no image."""

    def __init__(self, memo: Path | None = None, saves: bool = True) -> None:
        self._memo, self._saves = memo, saves
        self._verdicts: dict[str, bool] = {}
        if memo:
            with suppress(DamageError):
                self._verdicts = read_sealed(memo, FORMAT_VERSION)["verdicts"]
        self._known = len(self._verdicts)

    def are_frames(self, neighbours: Sequence[Pair]) -> bool:
        pairs = [(one, other) for one, other in neighbours if one.image_key != other.image_key]
        if len(pairs) < FEWEST_PAIRS:
            return False
        sample = _spread(pairs, PAIRS_SAMPLED)
        return self._verdict("frames", sample, lambda: _are_alike(sample))

    def continues(self, neighbours: Sequence[Pair]) -> bool:
        """Whether, in many of these pairs, one image is nearly the same as the other."""
        sample = _spread(neighbours, PAIRS_SAMPLED)
        if len(sample) < FEWEST_PAIRS:
            return False
        return self._verdict("continues", sample, lambda: _are_continued(sample))

    def repeats(self, rows: Sequence[Row]) -> bool:
        """Whether many of the test images are nearly the same as one of the training images."""
        test = _spread(_images(in_split(rows, "test")), TEST_SAMPLED)
        training = _images(in_split(rows, "train"))
        if len(test) < FEWEST_PAIRS or not training:
            return False
        sample = [*_spread(training, TRAINING_SAMPLED)]
        # A sample of a large task may have no frame near a test image, so its neighbours are added.
        for place in (attrgetter("image"), lambda row: row.line or 0):
            ordered = sorted(training, key=place)
            sample += [ordered[bisect(ordered, place(row), key=place) - 1] for row in test]
        sample = _images(sample)
        try:
            return self._verdict("repeats", [test, sample], lambda: _are_repeated(test, sample))
        except LogitbankError:  # The images of a retired task may be gone.
            return False

    def _verdict(self, kind: str, sets: Sequence[Sequence[Row]], judge: Callable[[], bool]) -> bool:
        key = digest([VERSION, kind, [[row.image_key for row in rows] for rows in sets]])
        if key not in self._verdicts:
            self._verdicts[key] = judge()
        return self._verdicts[key]

    def save(self) -> None:
        if self._memo and self._saves and len(self._verdicts) > self._known:
            with suppress(OSError):  # A memo that cannot be written only costs time.
                write_sealed(self._memo, {"verdicts": self._verdicts}, FORMAT_VERSION)


def _spread(items: Sequence[Item], most: int) -> Sequence[Item]:
    return items[:: math.ceil(len(items) / most) or 1]


def _images(rows: Sequence[Row]) -> list[Row]:
    return sorted({row.image_key: row for row in rows}.values(), key=attrgetter("image_key"))


def _are_repeated(test: Sequence[Row], training: Sequence[Row]) -> bool:
    edges = _edges([*test, *training])
    nearest = (edges[: len(test)] @ edges[len(test) :].T).max(axis=1)
    return bool((nearest >= SAME_EDGES).sum() >= max(FEWEST_PAIRS, REPEATED_SHARE * len(test)))


def _are_continued(pairs: Sequence[Pair]) -> bool:
    edges = _edges([row for pair in pairs for row in pair])
    own = (edges[::2] * edges[1::2]).sum(axis=1)
    return bool((own >= NEXT_EDGES).sum() >= max(FEWEST_PAIRS, CONTINUED_SHARE * len(pairs)))


def _edges(rows: Sequence[Row]) -> NDArray[np.float64]:
    """Which way brightness changes, less what all share: unrelated images have one outline too."""
    pixels = np.stack([_thumbnail(row.path) for row in rows]).reshape(-1, *THUMBNAIL, 3)
    edges = np.hstack([np.sign(np.diff(pixels, axis=n)).reshape(len(rows), -1) for n in (1, 2)])
    edges -= edges.mean(axis=0)
    return np.asarray(edges / np.maximum(np.linalg.norm(edges, axis=1, keepdims=True), 1))


def _are_alike(pairs: Sequence[Pair]) -> bool:
    paths = {row.image_key: row.path for pair in pairs for row in pair}
    places = {key: n for n, key in enumerate(paths)}
    first, second = np.array([[places[row.image_key] for row in pair] for pair in pairs]).T
    pixels = np.stack([_thumbnail(path) for path in paths.values()])
    centred = (pixels - pixels.mean(axis=1, keepdims=True)).reshape(len(pixels), -1)
    unit = centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1)
    correlations = unit @ unit.T
    own = correlations[first, second]
    levels = np.abs(pixels[first] - pixels[second]).mean(axis=(1, 2))
    if np.mean((own >= SAME_CORRELATION) & (levels <= SAME_LEVELS)) >= 0.5:
        return True
    closer_than = (correlations[first] < own[:, None]).sum(axis=1).mean() / max(len(paths) - 2, 1)
    # By chance, each rank is uniform from 0 to 1, with a variance of 1/12.
    needed = max(CLOSER_THAN, 0.5 + STANDARD_ERRORS / math.sqrt(12 * len(pairs)))
    return bool(closer_than >= needed and np.median(own) >= LEAST_CORRELATION)


def _thumbnail(path: Path) -> NDArray[np.float64]:
    return np.asarray(open_image(path).resize(THUMBNAIL, Resampling.BOX), float).reshape(-1, 3)
