"""Users' text files, and the wording of counts in messages."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from logitbank.cache.errors import LogitbankError

NOT_SPACE = re.compile(r"\S")


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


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


def read_labels(path: Path) -> list[str]:
    """One answer a line, in the user's own spelling."""
    labels = [line for _, line in read_lines(path)]
    if not labels:
        raise LogitbankError(f"{path} lists no answers. Write one on each line.")
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise LogitbankError(f"{path} lists {repeated[0]!r} twice. Keep one.")
    return labels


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
