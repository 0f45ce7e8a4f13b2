"""Users' text files, and the wording of counts in messages."""

import csv
import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import answer_name, tidy

NOT_SPACE = re.compile(r"\S")
# A label such as `[unk]` is no JSON.
JSON_START = re.compile(r"""[\[{]\s*(["'{]|$)""")
LABELS_FORM = "Write one answer on each line and nothing else, or give a JSON list of them."
LABELS_HEADERS = (
    *("answer", "answers", "possible answers"),
    *("label", "labels", "class", "classes", "name"),
)
log = logging.getLogger(__name__)


def counted(count: int, noun: str, plural: str = "") -> str:
    """`1 row` or `1,534 rows`. Give the `plural` if an s does not make it."""
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or f'{noun}s'}"


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise LogitbankError(f"{path}, line {line}, is not UTF-8. Save it as UTF-8.") from None


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, trimmed, with their numbers."""
    lines = enumerate(read_text(path).split("\n"), 1)
    return [(number, line.strip()) for number, line in lines if line.strip()]


def read_fields(path: Path, count: int, may_be_empty: bool = False) -> Iterator[list[str]]:
    """The parts of each line, between `|`."""
    for number, line in read_lines(path):
        parts = [part.strip() for part in line.split("|")]
        if len(parts) != count or not (may_be_empty or all(parts)):
            raise LogitbankError(f"{path}, line {number}, needs {count} parts between '|'.")
        yield parts


def read_labels(path: Path, task_answers: Collection[str] | None = None) -> list[str]:
    """The answers in a file, as it spells them. At least one must be in `task_answers`."""
    labels = listed_labels(path, task_answers or ())
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise LogitbankError(f"{path} lists {repeated[0]!r} twice. Keep one.")
    if task_answers is None:
        return labels
    others = [label for label in labels if answer_name(label) not in task_answers]
    if others == labels:
        raise LogitbankError(
            f"{path} lists {labels[:4]}, and none of its labels is an answer of the task, such as "
            f"{min(task_answers, default='')!r}. {LABELS_FORM}"
        )
    if others:
        count = counted(len(others), "label")
        log.warning("%s has %s that no row has as its answer: %s", path, count, others[:8])
    return labels


def listed_labels(path: Path, known: Collection[str], separators: str = "") -> list[str]:
    """The entries of a JSON list, or the lines of a file, which may be quoted as in a table.

    A line may not have several cells: between tabs, the `separators`, or the commas of a CSV file.
    A first line that could be a header must be a `known` answer.
    """
    lines, suffix = [line for _, line in read_lines(path)], path.suffix.lower()
    if suffix in (".json", ".jsonl") or (lines and JSON_START.match(lines[0])):
        values = [value for _, value in json_values(path)]
        labels = values[0] if len(values) == 1 and isinstance(values[0], list) else values
        if not all(type(value) in (str, int) and str(value).strip() for value in labels):
            raise LogitbankError(f"{path} is JSON, but not a list of answers. {LABELS_FORM}")
    else:
        labels = _column(path, lines, separators + ("," if suffix == ".csv" else ""))
        if labels and answer_name(labels[0]) in set(LABELS_HEADERS).difference(known):
            raise LogitbankError(f"{path} starts with the header {labels[0]!r}. {LABELS_FORM}")
    if not labels:
        raise LogitbankError(f"{path} lists no answers. {LABELS_FORM}")
    return [tidy(str(label)) for label in labels]


def _column(path: Path, lines: list[str], separators: str) -> list[str]:
    # The module csv takes one separator, so each that is not in quotes becomes a tab.
    text = re.sub(rf'("[^"]*")|[\t{separators}]', lambda cut: cut[1] or "\t", "\n".join(lines))
    records = csv.reader(text.splitlines(keepends=True), delimiter="\t", strict=True)
    try:
        filled = [[cell for cell in cells if cell.strip()] for cells in records]
    except csv.Error:
        raise LogitbankError(
            f"{path} has quotes that enclose no whole answer. {LABELS_FORM}"
        ) from None
    if wide := next((cells for cells in filled if len(cells) > 1), None):
        raise LogitbankError(
            f"{path} has several cells in a line: {wide[:4]}. If that is one answer, put it in "
            f"double quotes. {LABELS_FORM}"
        )
    return [cells[0] for cells in filled if cells]


def json_values(path: Path) -> list[tuple[int, Any]]:
    """The one value of a JSON file, or those of JSON Lines, each with its first line's number."""
    text, decoder = read_text(path), json.JSONDecoder()
    values: list[tuple[int, Any]] = []
    line, start, end = 1, 0, 0
    while found := NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # In JSON Lines, a record that is cut short shows only on the next line.
            line = line if values else error.lineno
            raise LogitbankError(f"{path}, line {line}, is not JSON: {error.msg}.") from None
        values.append((line, value))
    return values
