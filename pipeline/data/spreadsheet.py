"""Text in a CSV file that a spreadsheet will not run as a formula."""

import re
from typing import TypeVar

Cell = TypeVar("Cell")
# A signed number is left as it is.
FORMULA = re.compile(r"'*(?![+-]?\d+(\.\d+)?$)[=+\-@\t\r\n]")


def guarded(cell: Cell) -> Cell | str:
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell


def unguarded(text: str) -> str:
    return text[1:] if text.startswith("'") and FORMULA.match(text) else text
