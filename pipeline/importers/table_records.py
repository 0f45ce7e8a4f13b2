"""The records of the user's tables, under our column names and with our values."""

import difflib
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mode
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data import cells
from logitbank.pipeline.data.grids import DELIMITED
from logitbank.pipeline.data.json_shapes import Unreadable
from logitbank.pipeline.data.marks import Marks, with_marks, without_idle_split
from logitbank.pipeline.data.rows import UNLABELLED, tidy
from logitbank.pipeline.data.split_names import splits_in
from logitbank.pipeline.data.table import (
    CellReader,
    MissingColumnError,
    Record,
    as_json,
    read_table,
)
from logitbank.pipeline.importers.table_options import COLUMNS, TableOptions, plain, require_present

# Python's csv module reads no cell over 131,072 characters.
LONGEST_KEPT = 100_000
Tables = dict[Path, list[Record]]


def read_tables(files: Sequence[Path], options: TableOptions, image_of: CellReader) -> Tables:
    """`image_of` reads an image cell that is not text."""
    tables = {file: _read(file, options, image_of) for file in files}
    if len(files) > 1:
        names = dict.fromkeys(name for own in tables.values() for name in own[0].others)
        for file, own in tables.items():
            unit = f"{file}, {own[0].unit}"
            blank = dict.fromkeys(names, "")
            tables[file] = [replace(r, unit=unit, others=blank | r.others) for r in own]
    return tables


def rewritten(tables: Tables, options: TableOptions) -> Tables:
    """With each `--value` applied, and then only the records that `--only` chooses."""
    ours = {theirs: name for name, theirs in options.columns.items()}
    records = [record for own in tables.values() for record in own]
    for column, changes in options.values.items():
        name = ours.get(column, column)
        require_present("--value", _fields(records, [name]), name, set(changes))
        for record in records:
            own = record.cells if name in record.cells else record.others
            if name in own:
                own[name] = changes.get(plain(own[name]), own[name])
    if not options.only.values:
        return tables
    only = replace(options.only, values={ours.get(k, k): v for k, v in options.only.values.items()})
    chosen = iter(only.chosen(_fields(records, list(only.values))))
    kept = {file: [record for record in own if next(chosen)] for file, own in tables.items()}
    return {file: own for file, own in kept.items() if own}


def marked(records: list[Record]) -> tuple[list[Record], Marks]:
    """A split that cannot be told stops the import, as leaving its rows out would change scores."""
    blank = dict.fromkeys((name for record in records for name in record.cells), "")
    if any(len(record.cells) < len(blank) for record in records):
        records = [replace(record, cells=blank | record.cells) for record in records]
    for record in without_idle_split(records):
        if record.fault or cells.is_unlabelled(record.cells) or not record.cells["image"]:
            continue
        try:
            cells.split_of(record.cells)
        except LogitbankError as error:
            value = record.cells["split"]
            meant = min(splits) if len(splits := splits_in(value)) == 1 else "SPLIT"
            option = f"--value {shlex.quote(f'split:{value}={meant}')}"
            raise LogitbankError(
                f"{record.where}: {error}. Say which it is, as with {option}."
            ) from None
    try:
        return with_marks(records)
    except LogitbankError as error:
        raise LogitbankError(
            f"{error} `--column split=NAME` or `--column group=NAME` also chooses one, and "
            "`--value NAME:THEIRS=test` rewrites a value."
        ) from None


def _fields(records: Sequence[Record], names: Sequence[str]) -> list[Mapping[str, str]]:
    """The named cells of each record. The first has all of its cells, to suggest names from."""
    rows = (record.others | record.cells for record in records)
    return [next(rows), *({name: row[name] for name in names if name in row} for row in rows)]


def _read(file: Path, options: TableOptions, image_of: CellReader) -> list[Record]:
    mapped = options.columns
    unmapped = [name for name in COLUMNS if name in cells.REQUIRED or name not in mapped.values()]
    theirs = {name: name for name in unmapped} | dict(mapped)
    is_unlabelled = options.splits.get(file.resolve()) == UNLABELLED
    needed = {name: theirs[name] for name in cells.REQUIRED[: 1 if is_unlabelled else 3]}
    needed |= {} if is_unlabelled else mapped
    readers = {theirs["image"]: image_of, theirs["answer"]: _only_answer(theirs["answer"])}
    readers[theirs.get(cells.ALSO_ACCEPTED, "")] = as_json
    try:
        records = list(
            read_table(file, list(dict.fromkeys(needed.values())), list(theirs.values()), readers)
        )
    except MissingColumnError as error:
        raise LogitbankError(f"{error.finding} {_column_remedy(error, needed)}") from None
    if not records:
        raise LogitbankError(f"{file} has no rows.")
    if file.suffix.lower() in DELIMITED and (bad := next((r for r in records if r.fault), None)):
        # What such a row has taken in, or where its cells belong, cannot be told.
        raise LogitbankError(f"{file}, {bad.where}: {bad.fault}.")
    return [_renamed(record, theirs) for record in records]


def _only_answer(column: str) -> CellReader:
    several = Unreadable(
        f"a list; if any of it is right, add --column {cells.ALSO_ACCEPTED}={column}"
    )

    def read(cell: Any) -> Any:
        if (
            not isinstance(cell, list)
            or (listed := cells.listed_answers(as_json(cell) or "[]")) is None
        ):
            return cell
        return several if len(set(listed)) > 1 else next(iter(listed), "")

    return read


def _column_remedy(error: MissingColumnError, needed: Mapping[str, str]) -> str:
    free = [name for name in error.header if name and name not in needed.values()]
    options = []
    for ours, theirs in needed.items():
        if theirs in error.absent:
            close = difflib.get_close_matches(theirs, free, n=1, cutoff=0.45)
            meant = close or (free if len(free) == 1 else ["NAME"])
            options.append(f"--column {shlex.quote(f'{ours}={meant[0]}')}")
    return f"Say which column is meant, as with {' '.join(options)}."


def _renamed(record: Record, theirs: Mapping[str, str]) -> Record:
    ours = {name: record.cells[own] for name, own in theirs.items() if own in record.cells}
    others = {
        f"{name} (source)" if name in COLUMNS else name: tidy(cell)
        if len(cell) < LONGEST_KEPT
        else ""
        for name, cell in record.others.items()
    }
    if cells.TYPE in ours:
        others[cells.TYPE] = ours.pop(cells.TYPE)
    if "answer" in ours and theirs["answer"] == theirs.get(cells.ALSO_ACCEPTED):
        ours["answer"] = mode(cells.listed_answers(ours["answer"]) or [""])
    return replace(record, cells=ours, others=others)
