"""Whether images with consecutive numbers look like consecutive frames."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling

from logitbank.cache.errors import DamageError
from logitbank.cache.files import read_sealed, write_sealed
from logitbank.cache.keys import digest
from logitbank.pipeline.data.images import open_image
from logitbank.pipeline.data.rows import Row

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


class Likeness:
    """Verdicts are kept in `memo`, so that reading a task again opens no image."""

    def __init__(self, memo: Path | None = None) -> None:
        self._memo = memo
        self._verdicts: dict[str, bool] = {}
        if memo:
            with suppress(DamageError):
                self._verdicts = read_sealed(memo, FORMAT_VERSION)["verdicts"]
        self._known = len(self._verdicts)

    def are_frames(self, neighbours: Sequence[Pair]) -> bool:
        pairs = [(one, other) for one, other in neighbours if one.image_key != other.image_key]
        if len(pairs) < FEWEST_PAIRS:
            return False
        sample = pairs[:: math.ceil(len(pairs) / PAIRS_SAMPLED)]
        key = digest([VERSION, [[row.image_key for row in pair] for pair in sample]])
        if key not in self._verdicts:
            self._verdicts[key] = _are_alike(sample)
        return self._verdicts[key]

    def save(self) -> None:
        if self._memo and len(self._verdicts) > self._known:
            with suppress(OSError):  # A read-only bank only costs time.
                write_sealed(self._memo, {"verdicts": self._verdicts}, FORMAT_VERSION)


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
