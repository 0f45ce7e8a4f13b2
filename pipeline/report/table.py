"""A table of the report, and its CSV and Markdown. In each, a user's text stays text."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import pandas as pd
from pandas.api.types import is_numeric_dtype
from rich.filesize import decimal

from logitbank.pipeline.data.tables.formats import guarded

MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$#!]|:(?=\S)")


@dataclass(frozen=True)
class Spread:
    """A mean over seeds, and their standard deviation, which one seed does not have."""

    mean: float
    deviation: float

    @classmethod
    def of(cls, values: Iterable[float]) -> Self:
        series = pd.Series(list(values), dtype=float)
        return cls(float(series.mean()), float(series.std()))


@dataclass(frozen=True)
class MethodName:
    """A method in a table. People read its `text` and marks, and a CSV file has its key too."""

    key: str
    text: str
    keeps_rows: bool = False
    is_below_floor: bool = False


class Size(int):
    """A number of bytes."""


Cell = str | int | float | Spread | MethodName
# By the field of `MethodName`: its mark, its column in a CSV file, and what the mark means.
MARKS = {
    "keeps_rows": ("†", "keeps rows", "Keeps rows of old tasks, so it is never marked as best."),
    "is_below_floor": ("↓", "below floor", "Ends below the question-only floor."),
}


def shown(cell: Cell) -> str:
    if isinstance(cell, Spread):
        return " ± ".join(filter(None, [shown(cell.mean), shown(cell.deviation)]))
    if isinstance(cell, MethodName):
        marks = [mark for name, (mark, *_) in MARKS.items() if getattr(cell, name)]
        return shown(f"{cell.text} {''.join(marks)}")
    if isinstance(cell, Size):
        return decimal(cell)
    if isinstance(cell, float):
        return "" if math.isnan(cell) else f"{cell:z.3f}"
    return " ".join(str(cell).split())


def csv_text(frame: pd.DataFrame) -> str:
    @lru_cache(maxsize=None, typed=True)
    def written(cell: object) -> object:
        # The writer leaves a lone carriage return unquoted, and readers end the row there.
        return guarded(re.sub("\r\n?", "\n", cell)) if isinstance(cell, str) else cell

    frame = frame.apply(lambda column: column if is_numeric_dtype(column) else column.map(written))
    return frame.rename(columns=guarded).to_csv(index=False, lineterminator="\n")


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    title: str
    note: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    # What a reader must know before reading any number. It goes with the table in every format.
    notice: str = ""
    # For print. A heading above each column, which the column's name may start with, before ": ".
    groups: Sequence[str] = ()
    # By name: the columns whose best method is marked, and those whose numbers are not shares of 1.
    best: Collection[str] = ()
    less_is_better: Collection[str] = ()
    not_shares: Collection[str] = ()

    @property
    def heading(self) -> str:
        """The title, as the first sentence of a caption."""
        return shown(self.title) + ("" if self.title.endswith("?") else ".")

    @property
    def caption(self) -> str:
        names = [cell for row in self.rows for cell in row if isinstance(cell, MethodName)]
        legend = [
            f"{mark} {meaning}"
            for field, (mark, _, meaning) in MARKS.items()
            if any(getattr(name, field) for name in names)
        ]
        return shown(" ".join([self.note, *legend, self.notice]))

    @property
    def keeps_rows(self) -> list[bool]:
        """For each row: whether it is of a method that keeps rows of old tasks."""
        return [isinstance(row[0], MethodName) and row[0].keeps_rows for row in self.rows]

    @property
    def rules(self) -> set[int]:
        """The rows above which a rule sets apart the methods that keep rows from those compared."""
        keeps = self.keeps_rows if self.best else []
        return {n for n in range(1, len(keeps)) if keeps[n] != keeps[n - 1]}

    @property
    def is_text(self) -> list[bool]:
        """For each column: whether it holds no numbers, and so is set to the left."""
        columns = range(len(self.header))
        return [all(isinstance(row[n], str | MethodName) for row in self.rows) for n in columns]

    def texts(self) -> list[list[str]]:
        return [[shown(cell) for cell in row] for row in (self.header, *self.rows)]

    def csv(self) -> str:
        """The table as CSV, with a column for each deviation so that every number is a number."""
        columns: list[pd.Series[Any]] = []
        for n, name in enumerate(self.header):
            cells = [row[n] for row in self.rows]
            columns.append(pd.Series(map(_for_programs, cells), name=name))
            if any(isinstance(cell, Spread) for cell in cells):
                deviations = [getattr(cell, "deviation", None) for cell in cells]
                columns.append(pd.Series(deviations, name=f"{name} sd"))
        names = [row[0] for row in self.rows]
        if any(isinstance(name, MethodName) for name in names):
            fields = {"text": "display name"} | {field: mark[1] for field, mark in MARKS.items()}
            columns += [
                pd.Series([getattr(name, field, None) for name in names], name=title)
                for field, title in fields.items()
            ]
        if self.notice:
            columns.append(pd.Series([self.notice] * len(self.rows), name="note"))
        return csv_text(pd.concat(columns, axis=1))

    def markdown(self) -> str:
        def escaped(text: str) -> str:
            return MARKDOWN_SPECIAL.sub(r"\\\g<0>", text)

        header, *rows = (f"| {' | '.join(map(escaped, row))} |" for row in self.texts())
        rule = "|" + "".join("---|" if is_text else "---:|" for is_text in self.is_text)
        title = f"**{escaped(self.heading)}** {escaped(self.caption)}"
        return "\n".join([title, "", header, rule, *rows, ""])

    def best_cells(self) -> set[tuple[int, int]]:
        """The row and column of each column's best exemplar-free method, and of its equals."""
        cells, keeps_rows = set(), self.keeps_rows
        for column, name in enumerate(self.header):
            sign = -1 if name in self.less_is_better else 1
            values = {
                row: sign * round(cell.mean, 3)
                for row, line in enumerate(self.rows)
                if isinstance(cell := line[column], Spread) and not math.isnan(cell.mean)
                if not keeps_rows[row]
            }
            if name in self.best and len(set(values.values())) > 1:
                cells |= {(row, column) for row in values if values[row] == max(values.values())}
        return cells


def _for_programs(cell: Cell) -> Cell:
    if isinstance(cell, MethodName):
        return cell.key
    return cell.mean if isinstance(cell, Spread) else cell


def with_notices(tables: Iterable[Table], notices: Sequence[str]) -> dict[str, Table]:
    """The tables that have rows, by name, each with the notices."""
    return {table.name: replace(table, notice=" ".join(notices)) for table in tables if table.rows}
