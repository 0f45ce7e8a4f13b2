"""The options of `import` that choose, rename and rewrite a table's cells."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import UNLABELLED, tidy
from logitbank.pipeline.data.tables import cells
from logitbank.pipeline.settings import unknown

COLUMNS = (*cells.REQUIRED, *cells.OPTIONAL, cells.TYPE)
# In place of a file's split: its name does not give one.
DRAWN = "drawn"
PLACEHOLDER = "{label}"


def plain(text: str) -> str:
    return tidy(text).lower()


@dataclass(frozen=True)
class Only:
    """The values that a row must have one of, in each of some columns."""

    values: Mapping[str, set[str]]

    @classmethod
    def parse(cls, options: Sequence[str]) -> Self:
        values: dict[str, set[str]] = {}
        for option in options:
            column, equals, value = map(plain, option.partition("="))
            if not (column and equals):
                raise LogitbankError(f"--only takes COLUMN=VALUE, and not {option!r}.")
            values.setdefault(column, set()).add(value)
        return cls(values)

    def chosen(self, rows: Sequence[Mapping[str, str]]) -> list[bool]:
        for column, values in self.values.items():
            require_present("--only", rows, column, values)
        wanted = self.values.items()
        chosen = [
            all(plain(row.get(name, "")) in allowed for name, allowed in wanted) for row in rows
        ]
        if rows and not any(chosen):
            raise LogitbankError("No row has all the values that --only asks for.")
        return chosen


@dataclass(frozen=True)
class TableOptions:
    columns: Mapping[str, str]  # for each of our columns, the table's name for it
    values: Mapping[str, Mapping[str, str]]  # by column: for each of the table's values, ours
    splits: Mapping[Path, str]
    only: Only
    images: Path | None
    question: str | None  # for every row
    # For a question with the placeholder: a column of 1 and 0 for each label, if there are such,
    # and our names for the labels in a list.
    label_columns: Sequence[str]
    label_names: Mapping[str, str]

    @property
    def asks_each_label(self) -> bool:
        return PLACEHOLDER in (self.question or "")

    @classmethod
    def parse(
        cls,
        columns: Sequence[str] = (),
        values: Sequence[str] = (),
        splits: Sequence[str] = (),
        only: Sequence[str] = (),
        images: Path | None = None,
        question: str | None = None,
        label_columns: str | None = None,
    ) -> Self:
        rewritten: dict[str, dict[str, str]] = {}
        for column, theirs, ours in map(_value, values):
            rewritten.setdefault(column, {})[theirs] = ours
        if images and not images.is_dir():
            raise LogitbankError(f"--images takes a folder, and {images} is none.")
        renamed, by_file = dict(map(_column, columns)), dict(map(_split, splits))
        if question is not None and (not tidy(question) or "question" in renamed):
            raise LogitbankError("--question takes a text, in place of --column question=NAME.")
        marked = list(dict.fromkeys(filter(None, map(plain, (label_columns or "").split(",")))))
        names: dict[str, str] = {}
        if _has_placeholder(question or "", renamed, marked):
            for column in ("answer", renamed.get("answer", "")):
                names |= rewritten.pop(column, {})
        return cls(renamed, rewritten, by_file, Only.parse(only), images, question, marked, names)


def require_present(
    option: str, rows: Sequence[Mapping[str, str]], column: str, values: set[str]
) -> None:
    """Refuse an option that names a column or a value that no row has, as it is mistyped."""
    if not (found := {row[column] for row in rows if column in row}):
        raise LogitbankError(f"{option}: {unknown('column', column, list(rows[0]))}")
    known = sorted(set(map(plain, found)))
    if absent := sorted(values.difference(known)):
        raise LogitbankError(f"{option}, in `{column}`: {unknown('value', absent[0], known[:50])}")


def _has_placeholder(question: str, renamed: Mapping[str, str], marked: Sequence[str]) -> bool:
    """Whether the question is asked of each label. Options that do not go with it are refused."""
    has_it = PLACEHOLDER in question
    if other := re.search(r"\{\w*\}", question.replace(PLACEHOLDER, "")):
        raise LogitbankError(f"--question has {other[0]}, and only {PLACEHOLDER} is filled in.")
    if marked and not has_it:
        raise LogitbankError(f"--label-columns needs a --question with {PLACEHOLDER} in it.")
    if marked and "answer" in renamed:
        raise LogitbankError("Give --label-columns or --column answer=NAME, and not both.")
    if has_it and cells.ALSO_ACCEPTED in renamed:
        raise LogitbankError(f"A question with {PLACEHOLDER} has no {cells.ALSO_ACCEPTED} answers.")
    return has_it


def _column(option: str) -> tuple[str, str]:
    ours, _, theirs = map(plain, option.partition("="))
    if ours not in COLUMNS or not theirs:
        hint = "" if ours in COLUMNS else f": {unknown('column', ours, list(COLUMNS))}"
        raise LogitbankError(f"--column takes OURS=THEIRS{hint or '.'}")
    return ours, theirs


def _value(option: str) -> tuple[str, str, str]:
    column, colon, change = option.partition(":")
    theirs, equals, ours = change.rpartition("=")
    if not (column and colon and equals):
        raise LogitbankError(
            f"--value takes COLUMN:THEIRS=OURS, such as split:holdout=test, and not {option!r}."
        )
    return plain(column), plain(theirs), tidy(ours)


def _split(option: str) -> tuple[Path, str]:
    name, _, file = option.partition("=")
    split = {**cells.SPLIT_NAMES, UNLABELLED: UNLABELLED, DRAWN: DRAWN}.get(plain(name))
    if not (split and file):
        raise LogitbankError(
            f"--split takes SPLIT=FILE, where SPLIT is train, val, test, {UNLABELLED} or {DRAWN}."
        )
    return Path(file).expanduser().resolve(), split
