"""Each format of table file as a grid of cells, and text that a spreadsheet will not run."""

import csv
import io
import itertools
import json
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.conversations import ASSISTANT
from logitbank.pipeline.data.images.stills import IMAGE_SUFFIXES
from logitbank.pipeline.data.rows import tidy
from logitbank.pipeline.data.tables import chat_records
from logitbank.pipeline.data.tables.cells import only_split_in, splits_in
from logitbank.pipeline.data.text import json_values, read_text

Fields = dict[str, Any]
# Beside a list of records, these may say which split all of them are.
SPLIT_FIELDS = ("split", "subset", "dataset_type", "data_subtype")
Grid = Iterator[tuple[int, Sequence[Any]]]
DELIMITED = (".csv", ".tsv", ".txt")
DELIMITERS = ",;\t|"
# Read after a file's last line. It ends up inside a cell if a quote was left open.
END = "\uffff"
LINE, RECORD = "line", "record"
# Read so many at a time, as each may hold an image.
PARQUET_ROWS = 256
Cell = TypeVar("Cell")
# A signed number is left as it is.
FORMULA = re.compile(r"'*(?![+-]?\d+(\.\d+)?$)[=+\-@\t\r\n]")


@dataclass(frozen=True)
class Unreadable:
    """Stands for a cell whose value cannot be told."""

    reason: str


def _record_lists(document: Any, required: Collection[str]) -> list[list[Any]]:
    """Each list of records that the document may stand for. The header will tell which."""
    if not isinstance(document, dict) or _is_annotated(document):
        return [document if isinstance(document, list) else [document]]
    if document and all(_name_of(key) == "image" and _is_label(v) for key, v in document.items()):
        return [[{"image": image, "answer": label} for image, label in document.items()]]
    if isinstance(document.get("columns"), list) and _all(document.get("data"), list):
        return [[dict(zip(document["columns"], row, strict=False)) for row in document["data"]]]
    if len(lacking(document, required)) < len(required):
        return [_by_column(document) or [document]]
    lists = {key: value for key, value in document.items() if _all(value, dict)}
    tables = {key: records for key, records in lists.items() if _is_table(records, required)}
    if any(splits_in(key) - {"train"} for key in tables):
        return [[_in_split(key, record) for key, records in tables.items() for record in records]]
    if tables and "key" not in required:
        said = (document.get(name) for name in SPLIT_FIELDS)
        held_out = next((s for s in said if isinstance(s, str) and splits_in(s) - {"train"}), "")
        return [
            [_in_split(held_out, r) for r in records] if held_out else records
            for records in tables.values()
        ]
    keyed = [
        {_name_of(key): key, **record}
        for key, value in document.items()
        for record in ([value] if isinstance(value, dict) else lists.get(key, ()))
    ]
    # Lists of which no record is a whole row are no one table, as with `questions` and `answers`.
    is_keyed = len(lists) == len(document) and (
        "image" in map(_name_of, lists) or any(_is_table([record], required) for record in keyed)
    )
    return [keyed if is_keyed or not lists else max(lists.values(), key=len)]


def _is_table(records: list[Fields], required: Collection[str]) -> bool:
    return any(
        not lacking(row, required) for record in records[:20] for row in _rows_in(record, required)
    )


def _in_split(name: str, record: Fields) -> Fields:
    """The record with the split in `name`. An unclear name stays, for the user to be asked."""
    split = only_split_in(name) or name
    # A training list may hold validation rows.
    return {"split": split, **record} if split == "train" else {**record, "split": split}


def _rows_in(record: Fields, required: Collection[str]) -> Iterator[Fields]:
    """The record itself, unless its questions are in a conversation or a list within it."""
    if not (absent := lacking(record, required)):
        yield record
        return
    if _is_annotated(record):
        yield _annotated_row(record)
        return
    # A list with only answers in it is one row's, as when several people gave one each.
    inner = {
        name: value
        for name, value in record.items()
        if _all(value, dict)
        and len(absent) - len(lacking(value[0], absent)) >= min(2, len(required))
    }
    outer = {name: value for name, value in record.items() if name not in inner}
    shared = {name: value for name, value in outer.items() if name.lower() in required}
    if inner:
        yield from (outer | row | shared for rows in inner.values() for row in rows)
    elif chat_records.has_turns(record):
        yield from _exchanges(record, next(iter(required)))
    else:
        yield record


def lacking(record: Mapping[str, Any], required: Collection[str]) -> list[str]:
    absent = [name for name in required if name not in record]
    names = {tidy(name).lower() for name in record} if absent else ()
    return [name for name in absent if name not in names]


def _all(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, kind) for v in value)


def _is_label(value: Any) -> bool:
    return not (isinstance(value, dict) or _all(value, dict))


def _is_annotated(record: Fields) -> bool:
    """Whether it is a task as Label Studio exports it."""
    return isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)


def _annotated_row(record: Fields) -> Fields:
    """The task's data, and what people entered in each control: a list, if they differ.

    Skipped annotations and a model's predictions are no answers.
    """
    entered: dict[str, list[Any]] = {}
    for annotation in _objects_in(record["annotations"]):
        for result in _objects_in(not annotation.get("was_cancelled") and annotation.get("result")):
            if isinstance(value := result.get("value"), dict):
                said = value.get(str(result.get("type")), value.get("text"))
                values = entered.setdefault(str(result.get("from_name")), [])
                values += said if isinstance(said, list) else [said]
    cells = {k: v[0] if v.count(v[0]) == len(v) else v for k, v in entered.items() if v}
    return {"id": record.get("id"), **record["data"], **cells}


def _objects_in(value: Any) -> list[Fields]:
    return value if _all(value, dict) else []


def _name_of(key: str) -> str:
    return "image" if PurePosixPath(key).suffix.lower() in IMAGE_SUFFIXES else "key"


def _by_column(document: Fields) -> list[Fields]:
    """The rows of a table that pandas saved by column, each a list or an object by row."""
    columns = list(document.values())
    if _all(columns, list):
        if len(set(map(len, columns))) > 1:
            raise LogitbankError("its columns are lists of different lengths")
        return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    if _all(columns, dict):
        keys = dict.fromkeys(key for column in columns for key in column)
        return [{name: column.get(key) for name, column in document.items()} for key in keys]
    return []


def _exchanges(record: Fields, column: str) -> Iterator[Fields]:
    """A row for each question and its reply, with its image in `column`."""
    spent = (*chat_records.TURN_FIELDS, *chat_records.IMAGE_FIELDS, column)
    rest = {name: value for name, value in record.items() if name.lower() not in spent}
    named = next(({"image": cell} for name, cell in record.items() if name.lower() == column), {})
    try:
        turns = chat_records.turns_of(record | named)
    except LogitbankError as error:
        unusable = Unreadable(f"in a conversation that cannot be used: {error}")
        yield rest | {column: "", "question": unusable, "answer": ""}
        return
    images: list[Any] = []
    for asked, reply in pairwise(turns):
        images += [part.image for part in asked.parts if isinstance(part, chat_records.Shown)]
        if reply.role == ASSISTANT:
            several = Unreadable(f"one of {len(images)}, and a row has only one")
            image = several if len(images) > 1 else next(iter(images), "")
            question, answer = (
                " ".join(part for part in turn.parts if isinstance(part, str))
                for turn in (asked, reply)
            )
            yield rest | {column: image, "question": question, "answer": answer}


def grids(path: Path, required: Sequence[str]) -> tuple[list[Grid], str]:
    """The file's possible grids, and what their rows' numbers count.

    There is one for each delimiter, sheet or list, and the header will tell which is meant.
    """
    suffix = path.suffix.lower()
    if suffix in DELIMITED:
        lines = io.StringIO(read_text(path)).readlines()
        return [_delimited(path, lines, delimiter) for delimiter in DELIMITERS], LINE
    if suffix in (".json", ".jsonl"):
        if len(values := json_values(path)) != 1:
            return [_objects(path, values, required)], LINE
        try:
            lists = _record_lists(values[0][1], required)
        except LogitbankError as error:
            raise LogitbankError(f"{path} is not a table: {error}.") from None
        return [_objects(path, enumerate(records, 1), required) for records in lists], RECORD
    if suffix == ".parquet":
        return [_objects(path, enumerate(_parquet(path), 1), required, PARQUET_ROWS)], RECORD
    if suffix == ".xlsx":
        return _sheets(path), LINE
    raise LogitbankError(f"{path} must be a .csv, .tsv, .jsonl, .json, .xlsx or .parquet file.")


def _delimited(path: Path, lines: list[str], delimiter: str) -> Grid:
    reader = csv.reader([*lines, "\n", END], delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if cells != [END]:
                yield line, [unguarded(cell) for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise LogitbankError(f"{path}, line {line}: {error}. Look for a stray quote.") from None


def _objects(
    path: Path,
    records: Iterable[tuple[int, Any]],
    required: Sequence[str],
    named_by: int | None = None,
) -> Grid:
    """The records as a grid, under the fields of all the rows or of the first `named_by`."""

    def numbered_rows() -> Iterator[tuple[int, Fields]]:
        for number, record in records:
            if not isinstance(record, dict):
                raise LogitbankError(f"{path}: entry {number} is not an object with named fields.")
            yield from ((number, row) for row in _rows_in(record, required))

    rows = numbered_rows()
    first = list(itertools.islice(rows, named_by))
    names = list(dict.fromkeys(name for _, row in first for name in row))
    yield 0, names
    for number, row in itertools.chain(first, rows):
        yield number, [row.get(name) for name in names]


def _parquet(path: Path) -> Iterator[Fields]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            classes = _class_names(file.schema_arrow.metadata or {})
            for batch in file.iter_batches(PARQUET_ROWS):
                for row in batch.to_pylist():
                    yield row | {name: names.get(row[name]) for name, names in classes.items()}
    except ValueError as error:
        raise LogitbankError(f"{path} is not a Parquet file: {error}") from None


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    """By column, the names of the classes that the Hugging Face hub keeps as numbers."""
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {
        name: dict(enumerate(feature["names"]))
        for name, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def _sheets(path: Path) -> list[Grid]:
    import openpyxl

    def read(data_only: bool) -> Iterator[list[Any]]:
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), True, data_only=data_only)
        for sheet in book.worksheets:
            # Some programs state a sheet's size wrongly, and rows beyond it would be dropped.
            sheet.reset_dimensions()
            yield list(sheet.iter_rows())

    try:
        sheets = list(zip(read(data_only=True), read(data_only=False), strict=True))
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise LogitbankError(f"{path} is not an Excel workbook: {error}") from None
    return [
        enumerate(([*map(_shown, *rows)] for rows in zip(*sheet, strict=True)), 1)
        for sheet in sheets
    ]


def _shown(cell: Any, as_written: Any) -> Any:
    if cell.data_type == "e":
        return Unreadable(f"the spreadsheet error {cell.value}")
    if as_written.data_type == "f" and cell.value is None and cell.data_type == "n":
        return Unreadable("a formula with no saved result; open the file and save it")
    if isinstance(cell.value, int | float) and cell.number_format.endswith("%"):
        decimals = cell.number_format.partition(".")[2].count("0")
        return f"{cell.value:.{decimals}%}"
    return cell.value


def guarded(cell: Cell) -> Cell | str:
    """The cell, with an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


def unguarded(text: str) -> str:
    return text[1:] if text.startswith("'") and FORMULA.match(text) else text
