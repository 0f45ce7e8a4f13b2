"""Each kind of table file as a grid: rows of cells, each row with its line number."""

import csv
import io
import json
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.spreadsheet import unguarded
from logitbank.pipeline.data.text import read_lines, read_text

Grid = Iterator[tuple[int, Sequence[Any]]]
DELIMITERS = ",;\t|"


def grids(path: Path) -> list[Grid]:
    """One for each delimiter or sheet. The header will tell which is meant."""
    match path.suffix.lower():
        case ".csv" | ".tsv" | ".txt":
            lines = io.StringIO(read_text(path)).readlines()
            return [_delimited(path, lines, delimiter) for delimiter in DELIMITERS]
        case ".jsonl":
            return [
                _objects(path, [(n, parse_json(path, line, n)) for n, line in read_lines(path)])
            ]
        case ".json":
            found = parse_json(path, read_text(path))
            lists = (
                [v for v in found.values() if isinstance(v, list)]
                if isinstance(found, dict)
                else [found]
            )
            return [_objects(path, enumerate(rows, 1)) for rows in lists if isinstance(rows, list)]
        case ".parquet":
            return [_objects(path, enumerate(_parquet(path), 1))]
        case ".xlsx":
            return _sheets(path)
    raise LogitbankError(f"{path} must be a .csv, .tsv, .jsonl, .json, .xlsx or .parquet file.")


def parse_json(path: Path, text: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise LogitbankError(f"{path}, line {line}, is not JSON: {error.msg}.") from None


def _delimited(path: Path, lines: list[str], delimiter: str) -> Grid:
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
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

    try:
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise LogitbankError(f"{path} is not an Excel workbook: {error}") from None
    for sheet in book.worksheets:
        # Some programs state a sheet's size wrongly, and rows beyond it would be dropped.
        sheet.reset_dimensions()
    return [enumerate(sheet.iter_rows(values_only=True), 1) for sheet in book.worksheets]
