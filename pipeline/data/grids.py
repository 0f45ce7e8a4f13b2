"""Each kind of table file as a grid: rows of cells, each row with its line number."""

import csv
import io
import json
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.spreadsheet import unguarded
from logitbank.pipeline.data.text import read_lines, read_text

Grid = Iterator[tuple[int, Sequence[Any]]]
DELIMITED = (".csv", ".tsv", ".txt")
DELIMITERS = ",;\t|"
# Read after a file's last line. It ends up inside a cell if a quote was left open.
END = "\uffff"


@dataclass(frozen=True)
class Unreadable:
    """Stands for a cell whose value cannot be told."""

    reason: str


def grids(path: Path) -> list[Grid]:
    """One for each delimiter or sheet. The header will tell which is meant."""
    suffix = path.suffix.lower()
    if suffix in DELIMITED:
        lines = io.StringIO(read_text(path)).readlines()
        return [_delimited(path, lines, delimiter) for delimiter in DELIMITERS]
    if suffix == ".jsonl":
        return [_objects(path, [(n, parse_json(path, line, n)) for n, line in read_lines(path)])]
    if suffix == ".json":
        found = parse_json(path, read_text(path))
        values = found.values() if isinstance(found, dict) else [found]
        return [_objects(path, enumerate(rows, 1)) for rows in values if isinstance(rows, list)]
    if suffix == ".parquet":
        return [_objects(path, enumerate(_parquet(path), 1))]
    if suffix == ".xlsx":
        return _sheets(path)
    raise LogitbankError(f"{path} must be a .csv, .tsv, .jsonl, .json, .xlsx or .parquet file.")


def parse_json(path: Path, text: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise LogitbankError(f"{path}, line {line}, is not JSON: {error.msg}.") from None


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


def _objects(path: Path, numbered: Iterable[tuple[int, Any]]) -> Grid:
    rows = list(numbered)
    names = list(dict.fromkeys(name for _, row in rows if isinstance(row, dict) for name in row))
    yield 0, names
    for number, row in rows:
        if not isinstance(row, dict):
            raise LogitbankError(f"{path}: entry {number} is not an object with named fields.")
        yield number, [row.get(name) for name in names]


def _parquet(path: Path) -> list[dict[str, Any]]:
    import pyarrow.parquet

    try:
        return pyarrow.parquet.read_table(path).to_pylist()
    except ValueError as error:
        raise LogitbankError(f"{path} is not a Parquet file: {error}") from None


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
