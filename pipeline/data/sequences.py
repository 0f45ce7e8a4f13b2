"""Telling which images are frames of one video, where no column says so."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from logitbank.pipeline.data.likeness import Likeness, Pair
from logitbank.pipeline.data.rows import Row, grouped
from logitbank.pipeline.data.split_columns import below_common_folder, split_of_folder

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


def find_sequences(rows: Sequence[Row], likeness: Likeness | None) -> dict[str, str]:
    """By image key, the sequence of each evident frame. Without `likeness`, by names alone.

    Rows with an empty split are yet to be drawn. There a doubt keeps frames together. Where the
    split is given it keeps them apart, as a sequence in both train and test stops a run.
    """
    paths = _telling_paths(rows)
    drawing = not any(row.split for row in rows)
    named = _named(paths, drawing)
    if not drawing:
        named = _joined(named, likeness)
    found = {name: own for name, own in named.items() if len(own) > 1}
    taken = {row.image for own in found.values() for row in own}
    series = _series({path: row for path, row in paths.items() if row.image not in taken})
    series = {name: series[name] for name in _evident(series, likeness)}
    found |= series if drawing else _joined(series, likeness)
    return {row.image_key: name for name, own in found.items() for row in own}


def names_in_paths(rows: Sequence[Row]) -> dict[str, re.Match[str]]:
    """By image key, a name such as VID70 or patient_3 in the path."""
    paths = _telling_paths(rows)
    return {paths[path].image_key: match for path, match in _outermost_names(paths).items()}


def _telling_paths(rows: Sequence[Row]) -> dict[str, Row]:
    """Without folders such as train/, unless the numbering starts again in each of them."""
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


def _named(paths: dict[str, Row], drawing: bool) -> dict[str, list[Row]]:
    found, names = defaultdict(list), _outermost_names(paths)
    for path, row in paths.items():
        if match := names.get(path):
            found[match[0] if drawing else path[: match.end()]].append(row)
        elif shared := VIDEO.search(posixpath.basename(posixpath.dirname(row.image))):
            # The folder that holds them all.
            found[shared[0]].append(row)
    return found


def _joined(sequences: dict[str, list[Row]], likeness: Likeness | None) -> dict[str, list[Row]]:
    """cut/VID7 and grasp/VID7 are one video. Across a given split, they must look it too."""
    found: dict[str, list[Row]] = {}
    for video, own in grouped(sequences, _video_name).items():
        rows = [row for place in own for row in sequences[place]]
        is_in_doubt = len(own) > 1 and _crosses_split(rows)
        if is_in_doubt and not (likeness and likeness.repeats(rows)):
            found |= {place: sequences[place] for place in own}
        else:
            found[video] = rows
    return found


def _video_name(place: str) -> str:
    name = VIDEO.search(place) or PATIENT.search(place) or NUMBERED_SERIES.search(place)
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
    return {name: own for name, own in series.items() if len(own) > 1}


def _evident(series: dict[str, list[Row]], likeness: Likeness | None) -> Iterator[str]:
    def are_frames(pairs: list[Pair]) -> bool:
        return likeness is not None and likeness.are_frames(pairs)

    whole = {}
    for name, own in series.items():
        if not _crosses_split(own):
            whole[name] = own
        # One count may run through many videos, so only the frames that meet across the split tell.
        elif are_frames([pair for pair in pairwise(own) if _crosses_split(pair)]):
            yield name
    found = {name for name in whole if FRAME.search(name)}
    unnamed = [name for name in whole if name not in found]
    short = [name for name in unnamed if len(whole[name]) < LONG_SERIES]
    for names in [short, *([name] for name in unnamed if len(whole[name]) >= LONG_SERIES)]:
        if are_frames([pair for name in names for pair in pairwise(whole[name])]):
            found.update(names)
    # Among videos, a series that changes too fast to tell is a video too.
    mostly = 2 * sum(len(whole[name]) for name in found) > sum(map(len, whole.values()))
    yield from (name for name in whole if mostly or name in found)
