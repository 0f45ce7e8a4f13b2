"""Telling which images are frames of one video, where no column says so."""

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from PIL.Image import Resampling

from logitbank.cache.digests import FileDigests
from logitbank.pipeline.data.images.cores import on_cores
from logitbank.pipeline.data.images.stills import open_image
from logitbank.pipeline.data.rows import Row, grouped
from logitbank.pipeline.data.splits.columns import below_common_folder, split_of_folder
from logitbank.pipeline.data.splits.groups import one_spelling
from logitbank.pipeline.data.splits.likeness import Pair, evenly_sampled

NUMBERED = r"[-_ ]?\d+[a-z]?(?:(?![a-z\d])|(?=frame))"
VIDEO = re.compile(
    rf"(?<![a-z])(?:video|vid|sequence|seq|clip){NUMBERED}|(?<![^/])v\d+(?=[-_]\d+\.)",
    re.IGNORECASE,
)
PATIENT = re.compile(rf"(?<![a-z])(?:patient|subject|case|surgery){NUMBERED}", re.IGNORECASE)
FRAME = re.compile(r"frame[-_ ]?\*", re.IGNORECASE)
NUMBERED_SERIES = re.compile(r"[^/]*\d[^/]*\*[^/]*$")
NUMBER = re.compile(r"(\d+(?:\.\d+)?)")
# A longer series is compared with itself. A folder of one class is alike too, but in no order.
LONG_SERIES = 30

THUMBNAIL = (16, 16)
FEWEST_PAIRS, MOST_PAIRS = 3, 100
# Near-duplicates, by correlation and in levels of 255.
SAME_CORRELATION, SAME_LEVELS = 0.98, 6.0
# An unrelated image is closer than half of the others, and a video's next frame than most.
CLOSER_THAN, STANDARD_ERRORS, LEAST_CORRELATION = 0.68, 3.5, 0.5


def find_sequences(rows: Sequence[Row], digests: FileDigests) -> dict[str, str]:
    """By image key, the name of each evident frame's sequence.

    Rows with an empty split are yet to be drawn. There, an image that alone bears its video's
    name is in no sequence, and is drawn by its bytes.
    """
    paths = _telling_paths(rows)
    drawing = not any(row.split for row in rows)
    found = {name: frames for name, frames in _named(paths).items() if frames[1:] or not drawing}
    taken = {row.image for frames in found.values() for row in frames}
    series = _series({path: row for path, row in paths.items() if row.image not in taken})
    series = {name: series[name] for name in _evident(series, digests)}
    found |= series if drawing else _joined(series)
    return {row.image_key: name for name, frames in found.items() for row in frames}


def is_series(row: Row) -> bool:
    """Whether its group is a pattern, such as frame_*, which means nothing in another task."""
    return row.group_inferred and "*" in row.group


def names_in_paths(rows: Sequence[Row]) -> dict[str, re.Match[str]]:
    """By image key, a name such as VID70 or patient_3 in the path."""
    paths = _telling_paths(rows)
    return {paths[path].image_key: match for path, match in _outermost_names(paths).items()}


def _telling_paths(rows: Sequence[Row]) -> dict[str, Row]:
    """The rows by path, less folders such as train/ unless the numbering restarts in each."""
    named = sorted({row.image: row for row in rows}.values(), key=lambda row: row.image)
    frames = list({row.image_key: row for row in named}.values())
    paths = below_common_folder([row.image for row in frames])
    kept = [[f for f in parts[:-1] if not split_of_folder(f)] + parts[-1:] for parts in paths]
    restarts = len({tuple(parts) for parts in kept}) < len(kept)
    return dict(zip(map("/".join, paths if restarts else kept), frames, strict=True))


def _outermost_names(paths: dict[str, Row]) -> dict[str, re.Match[str]]:
    # One patient number on every image is more likely the name of the data set.
    patients = {match[0] if match else None for match in map(PATIENT.search, paths)}
    patterns = [VIDEO, PATIENT] if len(patients) > 1 else [VIDEO]
    return {
        path: min(matches, key=lambda match: match.start())
        for path in paths
        if (matches := [match for pattern in patterns if (match := pattern.search(path))])
    }


def _named(paths: dict[str, Row]) -> dict[str, list[Row]]:
    """The rows by the video or patient in their paths. cut/VID7 and grasp/vid07 are one video."""
    named, matches = [], _outermost_names(paths)
    for path, row in paths.items():
        if match := matches.get(path):
            # A path has kept a folder such as train/ only where the numbering starts again in it.
            splits = filter(split_of_folder, path[: match.start()].split("/")[:-1])
            named.append(("/".join([*splits, match[0]]), row))
        elif shared := VIDEO.search(posixpath.basename(posixpath.dirname(row.image))):
            # The folder that holds them all.
            named.append((shared[0], row))
    spellings, found = one_spelling(name for name, _ in named), defaultdict(list)
    for name, row in named:
        found[spellings[name]].append(row)
    return found


def _joined(series: dict[str, list[Row]]) -> dict[str, list[Row]]:
    """The series, with cut/op7_* and grasp/op7_* made one unless the given split parts them."""
    found: dict[str, list[Row]] = {}
    for name, places in grouped(series, _series_name).items():
        frames = [row for place in places for row in series[place]]
        if places[1:] and _crosses_split(frames):
            found |= {place: series[place] for place in places}
        else:
            found[name] = frames
    return found


def _series_name(place: str) -> str:
    name = NUMBERED_SERIES.search(place)
    return name[0] if name else place


def _crosses_split(rows: Sequence[Row]) -> bool:
    return {"train", "test"} <= {row.split for row in rows}


def _series(paths: dict[str, Row]) -> dict[str, list[Row]]:
    """Images whose paths differ in one number, in its order, under names such as a/img_*."""
    shapes = defaultdict(list)
    for path, row in paths.items():
        folder, name = posixpath.split(path)
        pieces = NUMBER.split(posixpath.splitext(name)[0])
        shapes[folder, *pieces[::2]].append((pieces, row))
    series = defaultdict(list)
    for (folder, *_), alike in shapes.items():
        places = range(1, len(alike[0][0]), 2)
        if varying := [n for n in places if len({pieces[n] for pieces, _ in alike}) > 1]:
            last = varying[-1]
            for pieces, row in sorted(alike, key=lambda entry: float(entry[0][last])):
                name = "".join([*pieces[:last], "*", *pieces[last + 1 :]])
                series[posixpath.join(folder, name)].append(row)
    return {name: frames for name, frames in series.items() if len(frames) > 1}


def _evident(series: dict[str, list[Row]], digests: FileDigests) -> Iterator[str]:
    """The names of those series that are videos."""
    whole = {}
    for name, frames in series.items():
        if not _crosses_split(frames):
            whole[name] = frames
        # One count may run through many videos, so only the frames that meet across the split tell.
        elif _are_frames([pair for pair in pairwise(frames) if _crosses_split(pair)], digests):
            yield name
    found = {name for name in whole if FRAME.search(name)}
    unnamed = [name for name in whole if name not in found]
    short = [name for name in unnamed if len(whole[name]) < LONG_SERIES]
    for names in [short, *([name] for name in unnamed if len(whole[name]) >= LONG_SERIES)]:
        if _are_frames([pair for name in names for pair in pairwise(whole[name])], digests):
            found.update(names)
    # Among videos, a series that changes too fast to tell is a video too.
    mostly = 2 * sum(len(whole[name]) for name in found) > sum(map(len, whole.values()))
    yield from (name for name in whole if mostly or name in found)


def _are_frames(neighbours: Sequence[Pair], digests: FileDigests) -> bool:
    """Whether these pairs of images are neighbouring frames. `digests` remembers the verdict."""
    # A task that was imported without its images has no signatures.
    pairs = [(a, b) for a, b in neighbours if a.image_key != b.image_key and a.signature]
    if len(pairs) < FEWEST_PAIRS:
        return False
    sample = evenly_sampled(pairs, MOST_PAIRS)
    keys, file = [row.image_key for pair in sample for row in pair], sample[0][0].path
    return digests.remembered(file, lambda _: str(_are_alike(sample)), "frames", keys) == "True"


def _are_alike(pairs: Sequence[Pair]) -> bool:
    """Whether these pairs of images are much more alike than other pairs among them.

    A drawn split follows from these verdicts, so any change to them moves users' test rows.
    """
    paths = {row.image_key: row.path for pair in pairs for row in pair}
    places = {key: n for n, key in enumerate(paths)}
    first, second = np.array([[places[row.image_key] for row in pair] for pair in pairs]).T
    thumbnails = on_cores(lambda p: open_image(p).resize(THUMBNAIL, Resampling.BOX), paths.values())
    pixels = np.array(thumbnails, float).reshape(len(paths), -1, 3)
    centred = (pixels - pixels.mean(axis=1, keepdims=True)).reshape(len(pixels), -1)
    unit = centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1)
    correlations = unit @ unit.T
    paired = correlations[first, second]
    levels = np.abs(pixels[first] - pixels[second]).mean(axis=(1, 2))
    if np.mean((paired >= SAME_CORRELATION) & (levels <= SAME_LEVELS)) >= 0.5:
        return True
    further = (correlations[first] < paired[:, None]).sum(axis=1)
    closer_than = further.mean() / max(len(paths) - 2, 1)
    # By chance, each rank is uniform from 0 to 1, with a variance of 1/12.
    needed = max(CLOSER_THAN, 0.5 + STANDARD_ERRORS / math.sqrt(12 * len(pairs)))
    return bool(closer_than >= needed and np.median(paired) >= LEAST_CORRELATION)
