"""A folder with a folder of images for each label, read as a table."""

from collections.abc import Mapping
from pathlib import Path
from statistics import mode

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import UNLABELLED
from logitbank.pipeline.data.tables.cells import only_split_in, splits_in
from logitbank.pipeline.data.tables.table import Record
from logitbank.pipeline.importers.layout import find_images
from logitbank.pipeline.settings import unknown

NAMES_SHOWN = 4
UNIT = "image"


def read_folders(root: Path, columns: Mapping[str, str], has_labels: bool) -> list[Record]:
    """A record for each image, without its question.

    Each level of folders is a column, `folder1` and so on, which `columns` may choose for ours.
    """
    paths = [path.relative_to(root) for path in find_images(root)]
    if paths and not has_labels:
        return [Record(n, {"image": p.as_posix()}, unit=UNIT) for n, p in enumerate(paths, 1)]
    labelled = [path for path in paths if not _is_unlabelled(path)]
    if not labelled:
        raise LogitbankError(f"{root} holds no folders of labelled images.")
    depth = mode(len(path.parts) for path in labelled)
    usual = [path.parent.parts for path in labelled if len(path.parts) == depth]
    levels = {f"folder{n}": set(names) for n, names in enumerate(zip(*usual, strict=True), 1)}
    columns = _with_defaults(root, levels, columns)
    records = []
    for number, path in enumerate(paths, 1):
        folders = dict(zip(levels, path.parent.parts, strict=False))
        cells = {ours: folders.get(level, "") for ours, level in columns.items()}
        if split := only_split_in(cells.get("split", "")):
            cells["split"] = split
        fault = None
        if _is_unlabelled(path):
            cells = dict.fromkeys(cells, "") | {"split": UNLABELLED}
        elif len(path.parts) != depth:
            fault = f"{path} lies at another depth than most images, so its label is not known"
        records.append(Record(number, {"image": path.as_posix(), **cells}, fault, unit=UNIT))
    return records


def _is_unlabelled(path: Path) -> bool:
    return any(UNLABELLED in splits_in(name) for name in path.parent.parts)


def _with_defaults(
    root: Path, levels: Mapping[str, set[str]], chosen: Mapping[str, str]
) -> dict[str, str]:
    """The level of folders for each of our columns. Only one level may hold the labels."""
    if absent := [level for level in chosen.values() if level not in levels]:
        raise LogitbankError(f"--column, for {root}: {unknown('column', absent[0], list(levels))}")
    free = {level: names for level, names in levels.items() if level not in chosen.values()}
    of_splits = [level for level, names in free.items() if all(map(splits_in, names))]
    # Training folders alone divide nothing.
    dividing = [level for level in of_splits if any(splits_in(n) != {"train"} for n in free[level])]
    dividing.sort(key=lambda level: len(free[level]) > 1)
    columns = ({"split": dividing[-1]} if dividing else {}) | dict(chosen)
    if "answer" in columns:
        return columns
    varied = [level for level, names in free.items() if len(names) > 1 and level not in of_splits]
    if len(varied) == 1:
        return columns | {"answer": varied[0]}
    if not varied:
        raise LogitbankError(f"{root} needs a folder of images for each of two labels or more.")
    shown = [f"{level} has {', '.join(sorted(levels[level])[:NAMES_SHOWN])}" for level in varied]
    raise LogitbankError(
        f"{root} has folders within folders: {'; '.join(shown)}. Say which are the labels, as "
        f"with --column answer={varied[0]}, and any videos or patients with --column group=."
    )
