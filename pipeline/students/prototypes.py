"""Prototypes of an old task's images, and a new task's images restyled to them.

A past student says little of use about images that are unlike its own, and those are not kept.
A prototype is the mean of several images' features, and a restyled image is a prototype plus what
sets one new image apart from the other new ones.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from safetensors.numpy import load_file

from logitbank.cache.features import CHUNK_IMAGES, Features
from logitbank.cache.keys import digest
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row, by_frame, grouped, pieces
from logitbank.pipeline.students.checkpoint import METHOD_STATE, Checkpoint
from logitbank.pipeline.versions import VERSIONS

# In a method's state: a record of each prototype, which counts its "images"; their means, as
# prototypes × patches × features; and each feature's spread around those.
PROTOTYPES, MEANS, SPREAD = "prototypes", "means", "spread"
MOST_PROTOTYPES = 100
# How many of the new task's images give its mean and spread.
SAMPLE_IMAGES = 512
# The least that a feature is divided by, as a share of the features' mean spread.
LEAST_SPREAD = 0.1
# How much of the old spread a restyled image gets. It was chosen on validation rows.
KEPT_SPREAD = 0.6


def prototype_rows(rows: Sequence[Row], min_images: int) -> list[list[Row]]:
    """The rows of each prototype's images, which have much the same answers.

    Each answer to a question, the rarest first, divides the images into those that have it and the
    others, wherever both parts are large enough. So no image is in two prototypes, whose difference
    could give it away.
    """
    frames = {frame[0].image_key: frame for frame in by_frame(rows)}
    least = max(min_images, math.ceil(len(frames) / MOST_PROTOTYPES))
    parts = [set(frames)] if len(frames) >= least else []
    answered = grouped(rows, lambda row: f"{row.question}\n{row.answer}")
    for _, some in sorted(answered.items(), key=lambda item: (len(item[1]), item[0])):
        images = {row.image_key for row in some}
        for part in parts.copy():
            if least <= len(inside := part & images) <= len(part) - least:
                part -= inside
                parts.append(inside)
    return [[row for image in sorted(part) for row in frames[image]] for part in parts]


def means_and_spread(
    image_sets: Sequence[Sequence[str]], read: Callable[[Sequence[str]], Values]
) -> tuple[Values, Values]:
    """Each set's mean features, and each feature's standard deviation around those means."""
    means, squares = [], np.zeros(())
    for images in image_sets:
        total = sum(read(some).sum(0, np.float64) for some in pieces(images, CHUNK_IMAGES))
        means.append(np.float32(total / len(images)))
        for some in pieces(images, CHUNK_IMAGES):
            squares = squares + np.square(read(some) - means[-1]).sum(0, np.float64).mean(0)
    return np.stack(means), np.sqrt(squares / sum(map(len, image_sets))).astype(np.float32)


def assigned_prototypes(rows: Sequence[Row], sizes: Sequence[int]) -> dict[str, int]:
    """The prototype of each new image. Each gets one, and the rest go by the prototypes' sizes."""
    images = sorted({row.image_key for row in rows}) if sizes else []
    places = np.linspace(0, sum(sizes), max(0, len(images) - len(sizes)), endpoint=False)
    rest = np.cumsum(sizes).searchsorted(places, side="right")
    return dict(zip(images, [*np.argsort(sizes, stable=True)[::-1], *rest], strict=False))


@dataclass(frozen=True)
class Restyling:
    """How a task's images are restyled for the past student that has the prototypes."""

    student: Checkpoint
    files: Sequence[Path]  # of the images' features. The first has the questions' too
    prototype_of: Mapping[str, int]  # by image key
    key: str  # a digest of all that decides the restyled features

    @classmethod
    def of(cls, student: Checkpoint, rows: Sequence[Row], files: Sequence[Features]) -> Self:
        sizes = [prototype["images"] for prototype in student.state_value(PROTOTYPES)]
        assigned = assigned_prototypes(rows, sizes)
        values = [[file.fingerprint, file.imported_checksum] for file in files]
        inputs = [student.files[METHOD_STATE], list(assigned), values, VERSIONS["lmt-rehearse"]]
        return cls(student, [file.path.resolve() for file in files], assigned, digest(inputs))


class RestyledFeatures(Features):
    """A task's features, which are restyled as they are read."""

    def __init__(self, restyling: Restyling) -> None:
        super().__init__(restyling.files[0])
        self._prototype_of = restyling.prototype_of
        self._file_of = {key: file for file in map(Features, restyling.files) for key in file.keys}
        sample = list(self._prototype_of)[:SAMPLE_IMAGES]
        mean, spread = means_and_spread([sample], self._as_they_are)
        old = load_file(restyling.student.file(METHOD_STATE))
        spread = spread.clip(min=max(LEAST_SPREAD * spread.mean(), 1e-6))
        self._scale = KEPT_SPREAD * old[SPREAD] / spread
        self._shifts = old[MEANS] - self._scale * mean

    def read(self, image_keys: Sequence[str]) -> Values:
        values = self._as_they_are(image_keys)
        for key, patches in zip(image_keys, values, strict=True):
            patches *= self._scale
            patches += self._shifts[self._prototype_of[key]]
        return values

    def _as_they_are(self, image_keys: Sequence[str]) -> Values:
        return np.concatenate([self._file_of[key].read([key]) for key in image_keys])
