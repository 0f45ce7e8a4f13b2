"""Each kind of table file as a grid: rows of cells, each row with its number."""

import csv
import io
import itertools
import json
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.json_shapes import Fields, Unreadable, record_lists, rows_in
from logitbank.pipeline.data.spreadsheet import unguarded
from logitbank.pipeline.data.text import json_values, read_text

Grid = Iterator[tuple[int, Sequence[Any]]]
DELIMITED = (".csv", ".tsv", ".txt")
DELIMITERS = ",;\t|"
# Read after a file's last line. It ends up inside a cell if a quote was left open.
END = "\uffff"
LINE, RECORD = "line", "record"
# Read so many at a time, as each may hold an image.
PARQUET_ROWS = 256


def grids(path: Path, required: Sequence[str]) -> tuple[list[Grid], str]:
    """One for each delimiter, sheet or list, of which the header will tell which is meant.

    With them comes what the rows' numbers count.
    """
    suffix = path.suffix.lower()
    if suffix in DELIMITED:
        lines = io.StringIO(read_text(path)).readlines()
        return [_delimited(path, lines, delimiter) for delimiter in DELIMITERS], LINE
    if suffix in (".json", ".jsonl"):
        if len(values := json_values(path)) != 1:
            return [_objects(path, values, required)], LINE
        try:
            lists = record_lists(values[0][1], required)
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
    """The header has the fields of all the rows, or of the first `named_by`."""

    def numbered_rows() -> Iterator[tuple[int, Fields]]:
        for number, record in records:
            if not isinstance(record, dict):
                raise LogitbankError(f"{path}: entry {number} is not an object with named fields.")
            yield from ((number, row) for row in rows_in(record, required))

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
                    yield row | {name: own.get(row[name]) for name, own in classes.items()}
    except ValueError as error:
        raise LogitbankError(f"{path} is not a Parquet file: {error}") from None


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    """The Hugging Face hub keeps a column of classes as numbers, and their names beside it."""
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
