"""Prototypes of an old task's images, and a new task's images restyled to them.

A past student says little of use about images that are unlike its own, and those are not kept.
A prototype is the mean of several images' features, and a restyled image is a prototype plus what
sets one new image apart from the other new ones.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from logitbank.cache.features import CHUNK_IMAGES, Features
from logitbank.cache.keys import digest
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row, by_frame, grouped, pieces
from logitbank.pipeline.students.checkpoint import METHOD_STATE, Checkpoint
from logitbank.pipeline.versions import VERSIONS

# Gives the features of the images with these keys, as images × patches × features.
Reader = Callable[[Sequence[str]], Values]
# In a method's state: a record of each prototype, which counts its "images"; their `rounded` means,
# as prototypes × patches × features; and each feature's spread around those.
PROTOTYPES, MEANS, SPREAD = "prototypes", "means", "spread"
MOST_PROTOTYPES = 100
# A set shows one picture if half its images are nearer to their mean than this share of the task's
# variance, in squared distance. Noisy copies of a frame have up to 0.04, and the stream's sets 0.12
# or more.
LEAST_VARIETY = 0.1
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


def varied(parts: Sequence[list[Row]], read: Reader) -> list[list[Row]]:
    """The parts, joined in pairs for as long as their images are too alike.

    The mean of frames in which nothing moves is one of those frames. A part that is still so when
    no other is left to join is dropped.
    """
    if not parts:
        return []
    every = images_of([row for rows in parts for row in rows])
    least = LEAST_VARIETY * _distances(every, _mean(every, read).mean(0), read).mean()
    kept = list[list[Row]]()
    while parts:
        alike = list[list[Row]]()
        for rows in parts:
            images = images_of(rows)
            distance = np.median(_distances(images, _mean(images, read), read))
            (kept if distance > least else alike).append(rows)
        parts = [[*chain(*pair)] for pair in pieces(alike, 2)] if len(alike) > 1 else []
    return kept


def images_of(rows: Sequence[Row]) -> list[str]:
    return sorted({row.image_key for row in rows})


def means_and_spread(image_sets: Sequence[Sequence[str]], read: Reader) -> tuple[Values, Values]:
    """Each set's mean features, and each feature's standard deviation around those means."""
    means, squares = [_mean(images, read) for images in image_sets], np.zeros(())
    for images, mean in zip(image_sets, means, strict=True):
        for some in pieces(images, CHUNK_IMAGES):
            squares = squares + np.square(read(some) - mean).sum(0, np.float64).mean(0)
    return np.stack(means), np.sqrt(squares / sum(map(len, image_sets))).astype(np.float32)


def rounded(means: Values, spread: Values) -> tuple[NDArray[np.int8], Values]:
    """The means in whole spreads, and the spread, which is raised where they would not fit a byte.

    Two exact means, from runs of a task with and without one image, would give that image's
    features, and two exact spreads their sizes. An image moves either by only a fraction of a
    spread, so rounding loses most of it. The spread is rounded to a quarter of an octave.
    """
    spread = np.maximum(spread, np.abs(means).max((0, 1)) / 116).clip(min=1e-12)
    spread = np.exp2(np.rint(4 * np.log2(spread)) / 4)
    return np.rint(means / spread).astype(np.int8), spread


def _mean(images: Sequence[str], read: Reader) -> Values:
    total = sum(read(some).sum(0, np.float64) for some in pieces(images, CHUNK_IMAGES))
    return np.asarray(total / len(images), np.float32)


def _distances(images: Sequence[str], centre: Values, read: Reader) -> Values:
    """Each image's mean squared difference from the centre."""
    chunks = pieces(images, CHUNK_IMAGES)
    return np.concatenate([np.square(read(some) - centre).mean((1, 2)) for some in chunks])


def assigned_prototypes(rows: Sequence[Row], sizes: Sequence[int]) -> dict[str, int]:
    """The prototype of each new image. Each gets one, and the rest go by the prototypes' sizes."""
    images = images_of(rows) if sizes else []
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
        self._shifts = old[MEANS] * old[SPREAD] - self._scale * mean

    def read(self, image_keys: Sequence[str]) -> Values:
        values = self._as_they_are(image_keys)
        for key, patches in zip(image_keys, values, strict=True):
            patches *= self._scale
            patches += self._shifts[self._prototype_of[key]]
        return values

    def _as_they_are(self, image_keys: Sequence[str]) -> Values:
        return np.concatenate([self._file_of[key].read([key]) for key in image_keys])
