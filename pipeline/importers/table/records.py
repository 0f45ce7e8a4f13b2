"""The records of the user's tables, under our column names and with our values."""

import difflib
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import mode
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import UNLABELLED, tidy
from logitbank.pipeline.data.splits.groups import (
    SplitSources,
    with_splits_and_groups,
    without_idle_split,
)
from logitbank.pipeline.data.tables import cells
from logitbank.pipeline.data.tables.formats import DELIMITED, Unreadable
from logitbank.pipeline.data.tables.table import (
    CellReader,
    MissingColumnError,
    Record,
    as_json,
    read_table,
)
from logitbank.pipeline.importers.table.joins import ID, Tables, joined
from logitbank.pipeline.importers.table.label_folders import read_folders
from logitbank.pipeline.importers.table.options import COLUMNS, TableOptions, plain, require_present

# Python's csv module reads no cell over 131,072 characters.
LONGEST_KEPT = 100_000
# The likely names of a column of questions.
QUESTIONS = re.compile(r"q|query|prompt|instruction|problem|\w*ques(tions?)?(text|str|en)?")


def read_tables(files: Sequence[Path], options: TableOptions, image_of: CellReader) -> Tables:
    """Each file's records, with questions and answers from separate files joined.

    `image_of` reads an image cell that is not text.
    """
    tables: Tables = {}
    halves: dict[str, Tables] = {"question": {}, "answer": {}}
    remedies = []
    for file in files:
        needed = _needed(file, options)
        try:
            records = _read(file, needed, options, image_of)
        except MissingColumnError as error:
            remedies.append(f"{error.finding} {_column_remedy(error, needed)}")
            if options.asks_each_label and needed.get("answer") in error.absent:
                remedies[-1] += " For a column of 1 and 0 for each label, give --label-columns."
            if not (found := _halves(file, error, options, image_of)):
                raise LogitbankError(remedies[-1]) from None
            for name, half in found.items():
                halves[name][file] = half
        else:
            named = [replace(r, unit=f"{file}, {r.unit}") for r in records if len(files) > 1]
            tables[file] = named or records
    if remedies:
        if not all(halves.values()):
            apart = "If questions and answers are in two files, give both."
            raise LogitbankError(f"{remedies[0]} {apart}")
        tables |= _complete(joined(halves["question"], halves["answer"], options.splits), options)
    return _with_all_columns(tables) if remedies or len(files) > 1 else tables


def _complete(tables: Tables, options: TableOptions) -> Tables:
    """The joined tables, if one half or the other gave each column that is needed."""
    for file, records in tables.items():
        names = dict.fromkeys(name for r in records for name in (*r.cells, *r.others))
        needed = {"image": "image", **options.columns}
        if absent := [theirs for ours, theirs in needed.items() if ours not in names]:
            error = MissingColumnError(file, absent, list(names))
            raise LogitbankError(f"{error.finding} {_column_remedy(error, needed)}")
    return tables


def _with_all_columns(tables: Tables) -> Tables:
    """Each record with the other columns of every table, and the required ones."""
    records = [record for listed in tables.values() for record in listed]
    blank = dict.fromkeys((name for record in records for name in record.others), "")
    required = dict.fromkeys(cells.REQUIRED, "")
    return {
        file: [replace(r, cells=required | r.cells, others=blank | r.others) for r in listed]
        for file, listed in tables.items()
    }


def rewritten(tables: Tables, options: TableOptions) -> Tables:
    """The tables with each `--value` applied, and only the records that `--only` chooses."""
    ours = {theirs: name for name, theirs in options.columns.items()}
    records = [record for listed in tables.values() for record in listed]
    for column, changes in options.values.items():
        name = ours.get(column, column)
        require_present("--value", _fields(records, [name]), name, set(changes))
        for record in records:
            holder = record.cells if name in record.cells else record.others
            if name in holder:
                holder[name] = changes.get(plain(holder[name]), holder[name])
    if not options.only.values:
        return tables
    only = replace(options.only, values={ours.get(k, k): v for k, v in options.only.values.items()})
    chosen = iter(only.chosen(_fields(records, list(only.values))))
    kept = {file: [record for record in listed if next(chosen)] for file, listed in tables.items()}
    return {file: listed for file, listed in kept.items() if listed}


def with_sources(records: list[Record]) -> tuple[list[Record], SplitSources]:
    """The records with their splits and groups, and where those come from.

    A split that cannot be told stops the import, as leaving its rows out would change scores.
    """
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
            meant = cells.only_split_in(value) or "SPLIT"
            option = f"--value {shlex.quote(f'split:{value}={meant}')}"
            raise LogitbankError(
                f"{record.where}: {error}. Say which it is, as with {option}."
            ) from None
    try:
        return with_splits_and_groups(records)
    except LogitbankError as error:
        raise LogitbankError(
            f"{error} `--column split=NAME` or `--column group=NAME` also chooses one, and "
            "`--value NAME:THEIRS=test` rewrites a value."
        ) from None


def _fields(records: Sequence[Record], names: Sequence[str]) -> list[Mapping[str, str]]:
    """The named cells of each record. The first has all of its cells, to suggest names from."""
    rows = (record.others | record.cells for record in records)
    return [next(rows), *({name: row[name] for name in names if name in row} for row in rows)]


def _needed(file: Path, options: TableOptions) -> dict[str, str]:
    """For each of our columns that a whole table must have, the table's name for it."""
    if options.splits.get(file.resolve()) == UNLABELLED:
        return {"image": options.columns.get("image", "image")}
    given = {"question": options.question, "answer": options.label_columns}
    required = [name for name in cells.REQUIRED if not given.get(name)]
    return {name: name for name in required} | dict(options.columns)


def _read(
    file: Path, needed: Mapping[str, str], options: TableOptions, image_of: CellReader
) -> list[Record]:
    if file.is_dir():
        if options.asks_each_label and "answer" in needed:
            raise LogitbankError(
                f"{file} is a folder, which gives each image one label. Ask one question of them "
                "all, or list each image's labels in a table."
            )
        records = read_folders(file, options.columns, "answer" in needed)
    else:
        records = _read_file(file, needed, options, image_of)
    if not options.question:
        return records
    if asking := next((record for record in records if record.cells.get("question")), None):
        raise LogitbankError(f"{file}, {asking.where}, has a question, so leave out --question.")
    return [record.with_cell("question", options.question) for record in records]


def _read_file(
    file: Path, needed: Mapping[str, str], options: TableOptions, image_of: CellReader
) -> list[Record]:
    mapped = options.columns
    unmapped = [name for name in COLUMNS if name in cells.REQUIRED or name not in mapped.values()]
    theirs = {name: name for name in unmapped} | dict(mapped) | dict(needed)
    answer_of = as_json if options.asks_each_label else _only_answer(theirs["answer"])
    readers = {theirs["image"]: image_of, theirs["answer"]: answer_of}
    readers[theirs.get(cells.ALSO_ACCEPTED, "")] = as_json
    required = list(dict.fromkeys(needed.values()))
    records = list(read_table(file, required, list(theirs.values()), readers))
    if not records:
        raise LogitbankError(f"{file} has no rows.")
    if file.suffix.lower() in DELIMITED and (bad := next((r for r in records if r.fault), None)):
        # What such a row has taken in, or where its cells belong, cannot be told.
        raise LogitbankError(f"{file}, {bad.where}: {bad.fault}.")
    return [_renamed(record, theirs) for record in records]


def _halves(
    file: Path, error: MissingColumnError, options: TableOptions, image_of: CellReader
) -> dict[str, list[Record]]:
    """The file's questions or its answers, or two lists with each, if they have ids."""
    theirs = {name: options.columns.get(name, name) for name in ("question", "answer")}
    halves: dict[str, list[Record]] = {}
    if options.question or not set(theirs.values()) & set(error.absent):
        return halves
    ids = [name for name in error.header if cells.squashed(name) in ("questionid", "qid")]
    for name, key in product(theirs, dict.fromkeys([*ids, *cells.ID_COLUMNS])):
        if name not in halves:
            with suppress(MissingColumnError):
                needed = {name: theirs[name], ID: key}
                halves[name] = _read_file(file, needed, options, image_of)
    return halves


def _only_answer(column: str) -> CellReader:
    """A reader of answer cells, which takes a list that has just one answer for that answer."""
    several = Unreadable(
        f"a list; if any of it is right, add --column {cells.ALSO_ACCEPTED}={column}. "
        f"{cells.SEVERAL_LABELS}"
    )

    def read(cell: Any) -> Any:
        listed = cells.listed_answers(as_json(cell) or "[]") if isinstance(cell, list) else None
        if listed is None:
            return cell
        return several if len(set(listed)) > 1 else next(iter(listed), "")

    return read


def _column_remedy(error: MissingColumnError, needed: Mapping[str, str]) -> str:
    free = [name for name in error.header if name and name not in needed.values()]
    options, lead = [], "Say which column is meant"
    for ours, theirs in needed.items():
        if theirs not in error.absent:
            continue
        if theirs == "question":
            # A column of labels that is taken for the questions gives the answers away.
            meant = [n for n in free if QUESTIONS.fullmatch(cells.squashed(n))]
        else:
            close = difflib.get_close_matches(theirs, free, n=1, cutoff=0.45)
            meant = close or (free if len(free) == 1 else ["NAME"])
        if meant:
            options.append(f"--column {shlex.quote(f'{ours}={meant[0]}')}")
        else:
            options.append("--question TEXT")
            lead = "If no column holds questions for --column to name, ask one of every row"
    return f"{lead}, as with {' '.join(options)}."


def _renamed(record: Record, theirs: Mapping[str, str]) -> Record:
    ours = {name: record.cells[column] for name, column in theirs.items() if column in record.cells}
    others = {}
    for name, cell in record.others.items():
        heading = f"{name} (source)" if name in COLUMNS else name
        others[heading] = tidy(cell) if len(cell) < LONGEST_KEPT else ""
    others |= {name: ours.pop(name) for name in (cells.TYPE, ID) if name in ours}
    if "answer" in ours and theirs["answer"] == theirs.get(cells.ALSO_ACCEPTED):
        ours["answer"] = mode(cells.listed_answers(ours["answer"]) or [""])
    return replace(record, cells=ours, others=others)
