"""Tables as people and spreadsheets save them. Every cell comes out as text."""

import datetime
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import tidy
from logitbank.pipeline.data.tables.cells import ALSO_ACCEPTED, SEVERAL_LABELS
from logitbank.pipeline.data.tables.formats import (
    DELIMITED,
    DELIMITERS,
    END,
    LINE,
    Grid,
    Unreadable,
    grids,
)

# A spreadsheet may have a title and notes above its header.
HEADER_WITHIN = 20
NOT_TEXT = (Unreadable, list, dict, bytes)
# Turns a cell that is not text into text, or into an `Unreadable`.
CellReader = Callable[[Any], Any]


class MissingColumnError(LogitbankError):
    def __init__(self, path: Path, absent: list[str], header: list[str]) -> None:
        super().__init__(path, absent, header)
        self.absent, self.header = absent, header
        self.finding = (
            f"{path} has no column named {' or '.join(map(repr, absent))}. "
            f"Its header reads: {', '.join(header)}."
        )

    def __str__(self) -> str:
        return f"{self.finding} Rename the column."


@dataclass(frozen=True, slots=True)
class Record:
    line: int
    cells: dict[str, str]
    fault: str | None = None
    # The cells of the columns that were not asked for.
    others: dict[str, str] = field(default_factory=dict)
    unit: str = LINE  # what `line` counts

    @property
    def where(self) -> str:
        return f"{self.unit} {self.line}"

    def with_cell(self, name: str, value: str) -> "Record":
        return replace(self, cells={**self.cells, name: value})


def read_table(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    readers: Mapping[str, CellReader] | None = None,
) -> Iterator[Record]:
    """The rows' cells in the named columns, which are matched in any case."""
    readings, unit = grids(path, required)
    header, rows = _below_header(path, readings, required)
    readers = {ALSO_ACCEPTED: as_json, **(readers or {})}
    wanted = [name for name in (*required, *optional) if name in header]
    if repeated := [name for name in wanted if header.count(name) > 1]:
        raise LogitbankError(f"{path} has two columns named {repeated[0]!r}. Keep one.")
    places = {name: header.index(name) for name in wanted}
    width = max(n for n, name in enumerate(header, 1) if name)
    rest: dict[str, int] = {}
    for n, name in enumerate(header[:width]):
        if name not in places:
            rest[name if name and name not in rest else f"{name} (column {n + 1})".strip()] = n
    is_delimited = path.suffix.lower() in DELIMITED
    for line, cells in rows:
        texts = [_text(cell) for cell in cells] + [""] * (width - len(cells))
        named = {name: texts[n] for name, n in places.items()}
        if is_delimited:
            fault = _misquoted(texts, width)
        else:
            values = {name: cells[n] for name, n in places.items() if n < len(cells)}
            for name in readers.keys() & values.keys():
                if isinstance(values[name], list | dict | bytes):
                    values[name] = readers[name](values[name])
                    named[name] = _text(values[name])
            fault = _mistyped(values)
        if fault or any(texts) or any(named.values()):
            yield Record(line, named, fault, {name: texts[n] for name, n in rest.items()}, unit)


def as_json(cell: Any) -> str:
    """The cell as JSON, or nothing for what JSON cannot hold, such as an image."""
    try:
        return json.dumps(cell, ensure_ascii=False)
    except TypeError:
        return ""


def other_columns(records: Sequence[Record]) -> dict[str, list[str]]:
    return {name: [record.others[name] for record in records] for name in records[0].others}


def sound_records(
    path: Path, required: Sequence[str], optional: Sequence[str] = ()
) -> Iterator[Record]:
    """The records of `read_table`, for readers that stop at the first faulty row."""
    for record in read_table(path, required, optional):
        require_sound(path, record, required)
        yield record


def require_sound(path: Path, record: Record, required: Sequence[str]) -> None:
    faults = [f"the {name} is empty" for name in required if not record.cells[name]]
    if record.fault or faults:
        raise LogitbankError(f"{path}, {record.where}: {record.fault or faults[0]}.")


def _text(cell: Any) -> str:
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, NOT_TEXT):
        return as_json(cell) if cell else ""
    if isinstance(cell, float):
        # A column with a gap in it turns 2 into 2.0, and the gap into NaN.
        return "" if math.isnan(cell) else str(int(cell) if cell.is_integer() else cell)
    return "" if cell is None else str(cell).strip()


def _misquoted(texts: list[str], width: int) -> str | None:
    if len(texts) == width and "\n" not in "".join(texts):
        return None
    if any(text.endswith(END) for text in texts):
        return "a double quote is never closed, and takes in the rows below it"
    if any(texts[width:]):
        return (
            f"{len(texts)} cells stand under {width} column names; "
            "put double quotes around text that holds the delimiter"
        )
    # A later line of the cell that has a whole row's delimiters is most likely a row.
    below = [line for text in texts if "\n" in text for line in text.split("\n")[1:]]
    if any(line.count(mark) >= max(2, width - 1) for line in below for mark in DELIMITERS):
        return "a double quote takes in the rows below it; close it, or keep the cell on one line"
    return None


def _mistyped(cells: dict[str, Any]) -> str | None:
    for name, cell in cells.items():
        if isinstance(cell, datetime.date | datetime.time | datetime.timedelta) and name != "group":
            return f"the {name} was saved as the date or time {cell}; format the column as text"
        if isinstance(cell, Unreadable):
            return f"the {name} is {cell.reason}"
        if isinstance(cell, list | dict | bytes):
            if name == "image" and not isinstance(cell, list):
                return "the image is inside the table; `logitbank import table` writes it out"
            if name == "answer" and isinstance(cell, list):
                return f"the answer is a list; give one piece of text. {SEVERAL_LABELS}"
            return f"the {name} is a {type(cell).__name__}; give one piece of text"
    return None


def _below_header(
    path: Path, readings: list[Grid], required: Sequence[str]
) -> tuple[list[str], Grid]:
    candidates = []
    for grid in readings:
        best: tuple[int, list[str], Grid] | None = None
        for _, cells in itertools.islice(grid, HEADER_WITHIN):
            names = [tidy(_text(cell)).lower() for cell in cells]
            found = len(set(names) & set(required))
            if any(names) and (best is None or found > best[0]):
                best = found, names, grid
                if found == len(set(required)):
                    break
        if best:
            candidates.append(best)
    if not candidates:
        raise LogitbankError(
            f"{path} is empty, or has no named fields. It needs the columns {', '.join(required)}."
        )
    found, header, rows = max(candidates, key=lambda c: (c[0], len(c[1])))
    if absent := [name for name in required if name not in header]:
        raise MissingColumnError(path, absent, header)
    # A table of one column reads the same with any delimiter.
    is_one_column = path.suffix.lower() in DELIMITED and len(header) == 1
    if not is_one_column and sum(candidate[0] == found for candidate in candidates) > 1:
        raise LogitbankError(
            f"{path} has several sheets or lists with these columns. Keep one, or save each as a "
            "file and give them all to `logitbank import table`."
        )
    return header, rows
