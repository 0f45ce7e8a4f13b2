"""The splits of tables that are published as one file for each."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.cells import SPLIT_NAMES, is_unlabelled
from logitbank.pipeline.data.marks import without_idle_split
from logitbank.pipeline.data.rows import UNLABELLED
from logitbank.pipeline.data.split_columns import (
    below_common_folder,
    column_splits,
    require_none_held_out,
)
from logitbank.pipeline.data.split_names import split_of_folder, splits_in
from logitbank.pipeline.data.table import Record
from logitbank.pipeline.importers.table_options import DRAWN

REMEDY = "Say which it holds, with --split train=FILE, val=FILE or test=FILE."


def with_file_splits(
    tables: Mapping[Path, list[Record]], chosen: Mapping[Path, str]
) -> tuple[list[Record], list[str]]:
    """All the records, and what to tell the user. `chosen` has the splits that the user gave."""
    named = {
        file: {chosen[file.resolve()]} if file.resolve() in chosen else splits
        for file, splits in zip(tables, named_splits(list(tables)), strict=True)
    }
    # Training files alone divide nothing, and leave the split to the rows or to a draw.
    if not chosen and all(splits in ({"train"}, {UNLABELLED}) for splits in named.values()):
        named = {file: splits & {UNLABELLED} for file, splits in named.items()}
    records, notes, unsplit = [], [], []
    for file, own in tables.items():
        splits = named[file] - {DRAWN}
        if splits and file.resolve() not in chosen and (marked := _marked(file, own, splits)):
            own = marked
        elif len(splits) > 1:
            raise LogitbankError(f"The name of {file} may stand for two splits. {REMEDY}")
        elif splits:
            (split,) = splits
            own = [r if is_unlabelled(r.cells) else _with_split(r, split) for r in own]
            notes.append(f"The rows of {file.name} are {split} rows.")
        elif len(tables) > 1 and any(named.values()) and (marked := _marked(file, own, {"train"})):
            own = marked
        elif "split" not in own[0].cells:
            unsplit.append(file)
        records += own
    is_divided = any("split" in r.cells and not is_unlabelled(r.cells) for r in records)
    if unsplit and is_divided:
        raise LogitbankError(f"The other files give their split, but not {unsplit[0]}. {REMEDY}")
    if len(tables) == 1 and notes and not chosen:
        notes[0] += " To draw a split instead, give --split drawn=FILE."
    return records, notes


def named_splits(files: Sequence[Path]) -> list[set[str]]:
    """From the words of each file's name, or else of the folders that tell the files apart."""
    paths = below_common_folder([file.resolve().as_posix() for file in files])
    found = [[splits_in(name) for name in (Path(p[-1]).stem, *p[-2::-1])] for p in paths]
    return [
        next(filter(None, own), _beside_other_splits(file.resolve().parent))
        for own, file in zip(found, files, strict=True)
    ]


def _beside_other_splits(folder: Path) -> set[str]:
    """By itself, a folder `test` is as likely to be where someone tries things."""
    if not (split := split_of_folder(folder.name)):
        return set()
    others = {split_of_folder(path.name) for path in folder.parent.iterdir() if path.is_dir()}
    return {split} if others - {split, None} else set()


def _marked(file: Path, records: list[Record], named: set[str]) -> list[Record]:
    """The records, if a column gives their splits. A training file may hold validation rows."""
    records = without_idle_split(records)
    labelled = [record for record in records if not is_unlabelled(record.cells)]
    if not labelled:
        return records
    if not any(record.cells.get("split") for record in labelled):
        if not (given := column_splits(labelled)):
            require_none_held_out(labelled, [named == {"train"}] * len(labelled))
            return []
        splits = iter(given[1])
        records = [r if is_unlabelled(r.cells) else _with_split(r, next(splits)) for r in records]
    for record in records:
        if (
            "train" not in named
            and SPLIT_NAMES.get(record.cells.get("split", "").lower()) == "train"
        ):
            raise LogitbankError(
                f"The name of {file} says {min(named)}, but {record.where} is marked as train. "
                f"{REMEDY} To go by the marks, give --split drawn=FILE."
            )
    return records


def _with_split(record: Record, split: str) -> Record:
    return replace(record, cells={**record.cells, "split": split})
