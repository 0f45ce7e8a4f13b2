"""A table of the report, and its CSV and Markdown. In each, a user's text stays text."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import pandas as pd
from pandas.api.types import is_numeric_dtype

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


Cell = str | int | float | Spread


def shown(cell: Cell) -> str:
    if isinstance(cell, Spread):
        return " ± ".join(filter(None, [shown(cell.mean), shown(cell.deviation)]))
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
        return shown(f"{self.note} {self.notice}")

    @property
    def is_text(self) -> list[bool]:
        """For each column: whether it holds no numbers, and so is set to the left."""
        return [all(isinstance(row[n], str) for row in self.rows) for n in range(len(self.header))]

    def texts(self) -> list[list[str]]:
        return [[shown(cell) for cell in row] for row in (self.header, *self.rows)]

    def csv(self) -> str:
        """The table as CSV, with a column for each deviation so that every number is a number."""
        columns: list[pd.Series[Any]] = []
        for n, name in enumerate(self.header):
            cells = [row[n] for row in self.rows]
            columns.append(
                pd.Series([c.mean if isinstance(c, Spread) else c for c in cells], name=name)
            )
            if any(isinstance(cell, Spread) for cell in cells):
                deviations = [getattr(cell, "deviation", None) for cell in cells]
                columns.append(pd.Series(deviations, name=f"{name} sd"))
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
        """The row and column of each column's best method, and of any that round to the same."""
        cells = set()
        for column, name in enumerate(self.header):
            sign = -1 if name in self.less_is_better else 1
            values = {
                row: sign * round(cell.mean, 3)
                for row, line in enumerate(self.rows)
                if isinstance(cell := line[column], Spread) and not math.isnan(cell.mean)
            }
            if name in self.best and len(set(values.values())) > 1:
                cells |= {(row, column) for row in values if values[row] == max(values.values())}
        return cells


def with_notices(tables: Iterable[Table], notices: Sequence[str]) -> dict[str, Table]:
    """The tables that have rows, by name, each with the notices."""
    return {table.name: replace(table, notice=" ".join(notices)) for table in tables if table.rows}
