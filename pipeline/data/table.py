"""qa.csv and answer lists, as people and spreadsheets save them."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import tidy

REQUIRED = ("image", "question", "answer")
COLUMNS = (*REQUIRED, "split", "group")
DELIMITERS = ",;\t|"
# A spreadsheet may have a title and notes above its header.
HEADER_WITHIN = 20


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise LogitbankError(f"{path}, line {line}, is not UTF-8. Save it as UTF-8.") from None


def read_labels(path: Path) -> list[str]:
    """One answer a line, in the user's own spelling."""
    labels = [line.strip() for line in read_text(path).split("\n") if line.strip()]
    if not labels:
        raise LogitbankError(f"{path} lists no answers. Write one on each line.")
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise LogitbankError(f"{path} lists {repeated[0]!r} twice. Keep one.")
    return labels


def read_table(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number, and its cells in the columns that we know. All cells are text."""
    lines = io.StringIO(read_text(path)).readlines()
    above, delimiter, header = _find_header(path, lines)
    reader = csv.reader(lines[above + 1 :], delimiter=delimiter, skipinitialspace=True)
    line = above + 2
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, _record(f"{path}, line {line}", header, cells, delimiter)
            line = above + 2 + reader.line_num
    except csv.Error as error:
        raise LogitbankError(f"{path}, line {line}: {error}. Look for a stray quote.") from None


def _record(where: str, header: list[str], cells: list[str], delimiter: str) -> dict[str, str]:
    if any(cell.strip() for cell in cells[len(header) :]):
        raise LogitbankError(
            f"{where} has {len(cells)} cells under {len(header)} column names. "
            f"Put double quotes around text that holds {delimiter!r}."
        )
    if any(cell.count(delimiter) >= len(REQUIRED) - 1 and "\n" in cell for cell in cells):
        raise LogitbankError(
            f"{where} opens a double quote that takes in the rows below it. "
            "Close it, or put the cell's text on one line."
        )
    padded = cells + [""] * len(header)
    return {name: padded[n].strip() for n, name in enumerate(header) if name in COLUMNS}


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    candidates = [
        (n, delimiter, [tidy(cell).lower() for cell in cells])
        for n, line in enumerate(lines[:HEADER_WITHIN])
        for delimiter in DELIMITERS
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    ]
    if not any(any(names) for *_, names in candidates):
        raise LogitbankError(f"{path} is empty. It needs the columns {', '.join(REQUIRED)}.")
    above, delimiter, header = max(candidates, key=lambda found: len({*found[2]} & {*REQUIRED}))
    if absent := [name for name in REQUIRED if name not in header]:
        raise LogitbankError(
            f"{path} has no column named {' or '.join(map(repr, absent))}. "
            f"Its header reads: {', '.join(header)}. Rename or add the column."
        )
    if repeated := [name for name in COLUMNS if header.count(name) > 1]:
        raise LogitbankError(f"{path} has two columns named {repeated[0]!r}. Keep one.")
    return above, delimiter, header
