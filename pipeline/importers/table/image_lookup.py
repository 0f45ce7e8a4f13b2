"""Finding the images that a table's cells stand for, in files or inside the table itself.

One rule serves a whole table. Tried cell by cell, a loose rule would give a row whose image is
missing the mask of that name, or another video's frame.
"""

import io
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache
from itertools import compress
from pathlib import Path, PurePosixPath, PureWindowsPath
from statistics import multimode
from typing import Any
from urllib.parse import parse_qs, unquote

from PIL import Image

from logitbank.cache.keys import bytes_digest
from logitbank.pipeline.data.images.stills import IMAGE_SUFFIXES
from logitbank.pipeline.data.splits.columns import below_common_folder
from logitbank.pipeline.data.tables.cells import split_of_folder, splits_in
from logitbank.pipeline.data.tables.formats import Unreadable
from logitbank.pipeline.importers.layout import find_images
from logitbank.pipeline.portable.images import DAMAGE

Key = tuple[str, ...]
# For each name, the files that it may stand for.
Matches = dict[str, list[Path]]
LEADING_ZEROS = re.compile(r"(?<!\d)0+(?=\d)")
LAST_NUMBER = re.compile(r"(?<!\d)0*(\d+)$")
# A URL, or where Label Studio serves a file from.
ADDRESS = re.compile(r"[a-z][\w+-]+://|/data/(upload|local-files)/", re.IGNORECASE)
# Label Studio puts this before the name of each file that is uploaded.
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
LONGEST_NAME = 60


def look_up(names: Collection[str], base: Path, split: str, all_names: Collection[str]) -> Matches:
    """The files that each name may mean, by the strictest rule that finds half of the names.

    `all_names` has the other splits' names too.
    """
    attempts = []
    for matches in _attempts(names, base, split, all_names):
        if 2 * sum(len(files) == 1 for files in matches.values()) >= len(names):
            return matches
        attempts.append(matches)
    return max(attempts, key=lambda matches: sum(map(bool, matches.values())))


def _likeliest(name: str, split: str, files: list[Path]) -> list[Path]:
    """Of several files for a name, those in its split's folder, and then those of its suffix."""
    if len(files) > 1:
        paths = below_common_folder([file.as_posix() for file in files])
        in_folder = [split in map(split_of_folder, parts[:-1]) for parts in paths]
        named = [any(splits_in(part) == {split} for part in parts) for parts in paths]
        files = list(compress(files, in_folder)) or list(compress(files, named)) or files
    if len(files) > 1 and len({file.parent for file in files}) == 1:
        files = [file for file in files if name.endswith(file.suffix)] or files
    return files


def _attempts(
    names: Collection[str], base: Path, split: str, all_names: Collection[str]
) -> Iterator[Matches]:
    def narrowed(matches: Matches) -> Matches:
        return {name: _likeliest(name, split, matches[name]) for name in names}

    yield narrowed(_in_place(names, base))
    files = find_images(base)
    for key_of in (_parts, _loose_parts):
        yield narrowed(_anywhere(names, files, base, key_of))
    yield narrowed(_by_address(all_names, files, base))
    yield _of_one_series(narrowed(_by_number(names, files)))


def _in_place(names: Collection[str], base: Path) -> Matches:
    """Match each name as a path from `base`, with an image's suffix added if need be."""

    @cache
    def by_stem(folder: Path) -> Matches:
        stems: Matches = {}
        for file in sorted(folder.iterdir()) if os.path.isdir(folder) else ():  # noqa: PTH112
            if file.suffix.lower() in IMAGE_SUFFIXES:
                stems.setdefault(file.stem, []).append(file)
        return stems

    paths = {name: Path(os.path.normpath(base / name)) for name in names}
    return {
        name: [path] if os.path.isfile(path) else by_stem(path.parent).get(path.name, [])  # noqa: PTH113
        for name, path in paths.items()
    }


def _anywhere(
    names: Collection[str], files: list[Path], base: Path, key_of: Callable[[str], Key]
) -> Matches:
    """Match a name that ends a file's path, or that the path ends, as from another machine."""
    whole: dict[Key, list[Path]] = {}
    ends: dict[Key, list[Path]] = {}
    for file in files:
        key = key_of(file.relative_to(base).as_posix())
        whole.setdefault(key, []).append(file)
        for end in _ends(key):
            ends.setdefault(end, []).append(file)
    keys, home = {name: key_of(name) for name in names}, key_of(base.name)

    def from_elsewhere(name: str, key: Key) -> list[Path]:
        """The files whose whole path ends the name, if it is absolute or passes through `base`."""
        is_absolute = PureWindowsPath(name).root
        starts = (n for n in range(1, len(key)) if is_absolute or key[n - 1 : n] == home)
        return next(filter(None, (whole.get(key[n:]) for n in starts)), [])

    matches = {name: ends.get(key) or from_elsewhere(name, key) for name, key in keys.items()}
    return _uncontested(matches, keys)


def _by_address(names: Collection[str], files: list[Path], base: Path) -> Matches:
    """Match a URL or an upload to the file whose path has the longest end in common with it."""
    ends: dict[Key, list[Path]] = {}
    for file in files:
        for end in _ends(_uploaded_parts(file.relative_to(base).as_posix())):
            ends.setdefault(end, []).append(file)
    keys = {name: _uploaded_parts(_path_in(name)) for name in names}
    matches: Matches = {}
    for name, key in keys.items():
        tried = _ends(key) if ADDRESS.match(name) else [key]
        tried += [(*end[:-1], UPLOAD_PREFIX.sub("", end[-1])) for end in tried if end]
        matches[name] = next(filter(None, map(ends.get, tried)), [])
    return _uncontested(matches, keys)


def _path_in(address: str) -> str:
    """The address's host and path. Label Studio has the path of a local file after `?d=`."""
    if not ADDRESS.match(address):
        return address
    path, _, query = address.partition("#")[0].partition("?")
    return parse_qs(query).get("d", [unquote(path)])[0]


def _by_number(names: Collection[str], files: list[Path]) -> Matches:
    """Match a bare number to the files that end in it, as 42 ends COCO_val2014_000042.jpg."""
    numbered: Matches = {}
    for file in files:
        if found := LAST_NUMBER.search(file.stem):
            numbered.setdefault(found[1], []).append(file)
    return {name: numbered.get(LEADING_ZEROS.sub("", name), []) for name in names}


def _of_one_series(matches: Matches) -> Matches:
    """The matches that are named like most, so that mask_7 does not replace a lost frame_7."""
    series = {
        name: re.sub(r"\d", "", str(files[0].with_suffix("")))
        for name, files in matches.items()
        if len(files) == 1
    }
    usual = multimode(series.values())[:1]
    return matches | {name: [] for name, pattern in series.items() if pattern not in usual}


def _uncontested(matches: Matches, keys: Mapping[str, Key]) -> Matches:
    """The matches, less a file that two names claim, such as video1/7.png and video2/7.png."""
    claims = Counter(
        file for file, _ in {(files[0], keys[n]) for n, files in matches.items() if files}
    )
    return {
        name: files if files and claims[files[0]] == 1 else [] for name, files in matches.items()
    }


def _ends(key: Key) -> list[Key]:
    return [key[n:] for n in range(len(key))]


def _parts(name: str) -> Key:
    stem, suffix = os.path.splitext(name)  # noqa: PTH122 - a name may be empty
    return PurePosixPath(stem if suffix.lower() in IMAGE_SUFFIXES else name).parts


def _loose_parts(name: str) -> Key:
    """The name's parts, without what spreadsheets and Windows lose: leading zeros and case."""
    return tuple(LEADING_ZEROS.sub("", part.lower()) for part in _parts(name))


def _uploaded_parts(name: str) -> Key:
    """The name's parts as an upload has them: `_` for each space, and no brackets or such."""
    return tuple(re.sub(r"[^\w.-]", "", part.replace(" ", "_")) for part in _parts(name))


class EmbeddedImages:
    """Saves each distinct image that a table's cells hold in `folder`, and gives its path."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._saved: dict[str, Path] = {}

    def path_of(self, cell: Any) -> Any:
        if isinstance(cell, list):
            if len(cell) > 1:
                return Unreadable(f"one of {len(cell)}, and a row has only one")
            cell = next(iter(cell), "")
        fields = cell if isinstance(cell, dict) else {"bytes": cell}
        if not isinstance(content := fields.get("bytes"), bytes):
            return fields.get("path") or content or ""
        if (key := bytes_digest(content)) not in self._saved:
            self._saved[key] = self._save(content, str(fields.get("path") or ""))
        return str(self._saved[key])

    def _save(self, content: bytes, given: str) -> Path:
        """Save the image under its given folder and name, which may tell its video, or a number."""
        number = f"{len(self._saved):06d}"
        names = [re.sub(r"[^\w.-]", "_", part).strip(".") for part in re.split(r"[/\\]", given)]
        *folders, name = [name[-LONGEST_NAME:] for name in names if name][-2:] or [number]
        if Path(name).suffix.lower() not in IMAGE_SUFFIXES:
            name += _suffix_of(content)
        path = self.folder.joinpath(*folders, name)
        if path.exists():
            path = path.with_stem(f"{path.stem}-{number}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path


def _suffix_of(content: bytes) -> str:
    try:
        with Image.open(io.BytesIO(content)) as image:
            return f".{image.format}".lower().replace("jpeg", "jpg")
    except DAMAGE:
        return ".image"
