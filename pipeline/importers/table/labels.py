"""Images with several labels, each of which becomes a yes-or-no question."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import answer_name, grouped
from logitbank.pipeline.data.scores import LABEL, NO, YES
from logitbank.pipeline.data.tables import cells
from logitbank.pipeline.data.tables.table import Record
from logitbank.pipeline.data.text import counted
from logitbank.pipeline.importers.table.options import (
    PLACEHOLDER,
    TableOptions,
    plain,
    require_present,
)

# Every image gets a row for each, so a column of free text would make millions.
MOST_LABELS = 500
LABELS_SHOWN = 20
# With the commas and the semicolon of Chinese and Japanese.
SEPARATOR = re.compile(r"[,;|\n\uff0c\u3001\uff1b]")
BRACKETED = re.compile(r"(?:set)?[\[({](.*)[\])}]", re.DOTALL)
QUOTED = re.compile(r"""(?:np\.str_\()?(?:'([^']*)'|"([^"]*)")\)?""")


@dataclass(frozen=True)
class Labels:
    """The labels of a table, and how to ask about each."""

    names: Sequence[str]
    options: TableOptions

    @classmethod
    def of(cls, records: Sequence[Record], options: TableOptions) -> Self:
        """The label columns, or else every label that some record lists."""
        labelled = [r for r in records if not (r.fault or cells.is_unlabelled(r.cells))]
        if options.label_columns:
            others = [record.others for record in records]
            for column in options.label_columns:
                require_present("--label-columns", others, column, set())
            return cls(options.label_columns, options)
        given = {label for record in labelled for label in _listed(record)}
        rows = [{"answer": label} for label in ("", *given)]
        require_present("--value", rows, "answer", set(options.label_names))
        names = sorted(_named(given, options.label_names))
        if len(names) > MOST_LABELS:
            raise LogitbankError(
                f"The table has {len(names):,} labels, such as {names[0][:50]!r}, and the limit is "
                f"{MOST_LABELS}. Check --column answer=NAME."
            )
        if set(names) <= cells.BOOLEANS.keys():
            raise LogitbankError(
                f"The answers name no label to put in place of {PLACEHOLDER}: they hold only "
                f"{', '.join(names) or 'empty cells'}. Name the column that lists each image's "
                "labels with --column answer=NAME, or columns of 1 and 0 with --label-columns."
            )
        return cls(names, options)

    def rows(self, records: Sequence[Record]) -> list[Record]:
        """A record for each label, from all the records of one image."""
        if cells.is_unlabelled(records[0].cells):
            return [self._row(records[0], "", "")]
        unboxed = replace(records[0], cells=records[0].cells | dict.fromkeys(cells.CORNERS, ""))
        if self.options.label_columns:
            return [self._marked(record, column) for record in records for column in self.names]
        # A table may give each label a line of its own, with the box of that label.
        listing = {
            label: record
            for record in reversed(records)
            for label in _named(_listed(record), self.options.label_names)
        }
        return [
            self._row(listing.get(label, unboxed), label, YES if label in listing else NO)
            for label in self.names
        ]

    def summary(self, rows: Iterable[Record]) -> str:
        """Each label with its count, in which a misspelt one stands out."""
        counts = Counter(row.cells["question"] for row in rows if row.cells["answer"] == YES)
        by_label = Counter({answer_name(n): counts[self._question(n)] for n in self.names})
        shown = [f"{label} {count:,}" for label, count in by_label.most_common()]
        if len(shown) > LABELS_SHOWN:
            shown[LABELS_SHOWN // 2 : -LABELS_SHOWN // 2] = ["…"]
        return f"{counted(len(by_label), 'label')}, and their images: {', '.join(shown)}."

    def _marked(self, record: Record, column: str) -> Record:
        mark = plain(record.others.get(column, ""))
        if mark in cells.BOOLEANS:
            return self._row(record, column, YES if cells.BOOLEANS[mark] else NO)
        fault = f"`{column}` is {mark!r}, and must be 1 or 0; --value COLUMN:{mark}=0 rewrites it"
        return replace(self._row(record, column, ""), fault=fault)

    def _row(self, record: Record, label: str, answer: str) -> Record:
        others = {
            f"{name} (source)" if name == cells.TYPE else name: cell
            for name, cell in record.others.items()
            if name not in self.options.label_columns
        }
        asked = {"question": label and self._question(label), "answer": answer}
        others[cells.TYPE] = label and LABEL
        return replace(record, cells=record.cells | asked, others=others)

    def _question(self, label: str) -> str:
        return (self.options.question or "").replace(PLACEHOLDER, answer_name(label))


def in_one_order(records: Sequence[Record], merges: bool) -> tuple[list[Record], list[str]]:
    """Find answers that list the same things in other orders, and return a note on them.

    With `merges` they become one answer. Otherwise they stay, as a question may ask for an order.
    """
    answers = sorted({answer_name(record.cells.get("answer", "")) for record in records})
    # Numbers are left alone: 1,2 is not 2,1.
    lists = [text for text in answers if SEPARATOR.search(text) and any(map(str.isalpha, text))]
    by_parts = grouped(lists, lambda text: ", ".join(sorted(set(_in_text(text)) - {""})))
    if not (alike := {parts: texts for parts, texts in by_parts.items() if len(texts) > 1}):
        return list(records), []
    first, second, *_ = next(iter(alike.values()))
    merged = {text: parts for parts, texts in alike.items() for text in texts if merges}
    changed = [
        record.with_cell("answer", merged[name])
        if (name := answer_name(record.cells.get("answer", ""))) in merged
        else record
        for record in records
    ]
    return changed, [
        f"Warning: answers such as {first!r} and {second!r} list the same things, and "
        f"{'are made one answer' if merges else 'stay two answers'}. {cells.SEVERAL_LABELS}"
    ]


def _listed(record: Record) -> list[str]:
    """The labels in its answer, which is a JSON list or text."""
    text = record.cells["answer"]
    with suppress(ValueError):
        if isinstance(items := json.loads(text), list | dict):
            if isinstance(items, dict) or not all(type(item) in (str, int) for item in items):
                # Leaving the line out would say `no` of its labels, if its image has other lines.
                raise LogitbankError(f"{record.where}: {text[:80]} is not a list of labels' names.")
            return [plain(str(item)) for item in items]
    return _in_text(text)


def _in_text(text: str) -> list[str]:
    """The items of a list as Python or NumPy prints it, or with separators between them."""
    if bracketed := BRACKETED.fullmatch(text):
        text = bracketed[1]
    if text.startswith(("'", '"', "np.str_(")) and (quoted := QUOTED.findall(text)):
        unquoted = SEPARATOR.split(QUOTED.sub(",", text))
        return [*(plain(single or double) for single, double in quoted), *map(plain, unquoted)]
    is_numbers = re.fullmatch(r"[\d\s]+", text)
    return list(map(plain, text.split() if is_numbers else SEPARATOR.split(text)))


def _named(labels: Iterable[str], renamed: Mapping[str, str]) -> set[str]:
    """The labels by their names, without those that say that there is none."""
    return {answer_name(renamed.get(label, label)) for label in labels} - {*cells.NO_VALUE, "-"}
