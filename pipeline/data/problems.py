"""What is wrong with a task, and where."""

from dataclasses import dataclass
from typing import Self

from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.tables.formats import LINE
from logitbank.pipeline.data.tables.table import Record

MALFORMED = "a malformed cell"


@dataclass(frozen=True)
class Problem:
    line: int | None
    message: str
    # What rows like this one have, to count them by. Empty for a problem of the whole task.
    kind: str = ""
    unit: str = LINE  # what `line` counts

    @classmethod
    def at(cls, row: Row | Record, kind: str, message: str) -> Self:
        return cls(row.line, message, kind, row.unit)

    @property
    def where(self) -> str:
        return f"{self.unit} {self.line}" if self.line else ""

    def __str__(self) -> str:
        return f"{self.where}: {self.message}" if self.line else self.message


def faulty(column: str) -> str:
    """The kind of a problem with one cell."""
    return "a missing or unreadable image" if column == "image" else f"an empty or faulty {column}"
