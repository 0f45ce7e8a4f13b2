"""Multiple-choice rows, whose answer is the letter of a choice in another column.

A letter means something else in each row, so the choice's text becomes the answer.
"""

import ast
import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from string import ascii_lowercase
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import answer_name, grouped, tidy
from logitbank.pipeline.data.tables.cells import ALSO_ACCEPTED, listed_answers, squashed
from logitbank.pipeline.data.tables.table import Record, as_json

# Names that say that a column has the question's choices, as `treatment_options` does not.
CHOICE = r"(?:answer|ans|question|multiple|mcq?)?(?:choice|option|opt|alternative|candidate|选项)s?"
NAMED = re.compile(rf"{CHOICE}(?:list)?")
# What comes before the letter in `A` or `opa`. Two such columns are too few to go by.
SHORT = ("", "op", "ans", "answer")
LIST_NAME = re.compile(r"\w*(?:choices|options|alternatives|candidates|选项)(?:list)?")
# `B`, `(b)`, `B.`, `option B` or `2`.
POINTER = re.compile(r"(?:(?:option|choice|answer):? ?)?[(\[]?([a-z]|\d)[)\].:]?")
# The letters in `The answer is B`, `a,b` or `AC`, but not the article in `a hook`.
LETTERS = re.compile(r"\b[A-Z]+\b|\b[a-z]\b(?! \w)")
# `B: hook` or `(b) hook`.
LETTERED = re.compile(r"[(\[]?([a-zA-Z])(?: ?[)\].:]| - ) ?(.+)")


@dataclass(frozen=True)
class Choices:
    """One row's choices."""

    columns: Sequence[str]
    texts: Sequence[str]
    # False for a cell that is no list, whose choices cannot be counted off with certainty.
    is_ordered: bool = True

    @cached_property
    def by_letter(self) -> dict[str, str]:
        """The choices by letter. Written letters are cut off only if every choice has one."""
        pairs = zip(ascii_lowercase if self.is_ordered else "", self.texts, strict=False)
        listed = {letter: text for letter, text in pairs if text}
        parts = [_lettered(text) for text in listed.values()]
        # A choice such as `E. coli` only seems to have one.
        return dict(parts) if sorted(dict(parts)) == list(listed) else listed

    def has_place(self, mark: str) -> bool:
        """Whether there are enough choices for the letter or digit to mean one."""
        count = max((n for n, text in enumerate(self.texts, 1) if text), default=0)
        return int(mark) <= count if mark.isdigit() else mark in ascii_lowercase[:count]

    def spelled(self, answer: str) -> str:
        """The choice that the answer spells out, with or without its letter. Empty if none."""
        letter, rest = _lettered(answer)
        if rest and answer_name(rest) == answer_name(self.by_letter.get(letter, "")):
            return rest
        texts = filter(None, (*self.texts, *self.by_letter.values()))
        return answer if answer_name(answer) in map(answer_name, texts) else ""


def with_chosen_answers(records: Sequence[Record]) -> list[Record]:
    """The records of one table, with each choice's letter replaced by its text.

    A record whose choice cannot be told gets a fault.
    """
    if not records:
        return []
    possible = _possible_columns(list(records[0].others))
    if not (columns := next((c for stem, c in possible if _are_choices(stem, c)), None)):
        for _, doubtful in possible:
            _require_not_choices(records, doubtful)
        return list(records)
    offered = [_choices(record, columns) for record in records]
    fits = [
        choices.has_place(pointer)
        for record, choices in zip(records, offered, strict=True)
        if choices and (pointer := _pointer(record.cells["answer"])).isalpha()
    ]
    # `Y` and `N` are not the letters of two choices.
    if fits and not any(fits):
        return list(records)
    # With the choices `B`, `A` and `O`, the answer `A` is read as the table's other answers are.
    readings = Counter(
        (bool(_pointer(record.cells["answer"])), bool(choices.spelled(record.cells["answer"])))
        for record, choices in zip(records, offered, strict=True)
        if choices
    )
    lead_of_letters = readings[True, False] - readings[False, True]
    return [
        _chosen(record, choices, lead_of_letters) if choices else record
        for record, choices in zip(records, offered, strict=True)
    ]


def _possible_columns(names: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each series of columns that may be choices, then each list, with the stem of its names.

    A letter that has no column gets an empty name, so that the others keep their places.
    """
    found = []
    for stem, alike in grouped(filter(squashed, names), lambda name: squashed(name)[:-1]).items():
        by_end = {squashed(name)[-1]: name for name in alike}
        orders = [ascii_lowercase]
        if LIST_NAME.fullmatch(f"{stem}s") or NAMED.fullmatch(stem) or stem in ("ans", "answer"):
            orders.insert(0, "0123456789" if "0" in by_end else "123456789")
        for order in orders:
            columns = [by_end.get(end, "") for end in order]
            # Letters end other names too, as in `q` and `a`, or `x` and `y`.
            columns = columns if NAMED.fullmatch(stem) else list(takewhile(bool, columns))
            if sum(map(bool, columns)) > 1:
                found.append((stem, columns))
    return found + [(squashed(n), [n]) for n in names if LIST_NAME.fullmatch(squashed(n))]


def _are_choices(stem: str, columns: Sequence[str]) -> bool:
    """Whether the names say choices. `answer_1` and so on are as often people's answers."""
    is_short = stem in SHORT and len(columns) > 2 and squashed(columns[0]).endswith("a")
    return is_short or bool(NAMED.fullmatch(stem))


def _require_not_choices(records: Sequence[Record], columns: Sequence[str]) -> None:
    """Refuse columns whose names leave it open, if the answers read as pointing at them."""
    rows = [(_marks(r.cells["answer"]), c) for r in records if (c := _choices(r, columns))]
    marked = [(mark, choices) for marks, choices in rows for mark in marks]
    if 2 * len(marked) <= len(rows) or len({mark for mark, _ in marked}) < 2:
        return
    if all(c.has_place(mark) for mark, c in marked) and not all(_is_like(*m) for m in marked):
        raise LogitbankError(
            f"The answers may be the numbers or letters of the columns {_named(columns)}. If "
            "those mean something else, rename them or take them out. Only if they are choices, "
            "name them `choice_a` and so on, or `choices` for a list."
        )


def _is_like(mark: str, choices: Choices) -> bool:
    """Whether the cells are of the answer's kind, as readers' grades or other counts are."""
    kind = r"[-+\d.,\s]*" if mark.isdigit() else r"\s*[a-zA-Z]?"
    return all(re.fullmatch(kind, text) for text in choices.texts)


def _named(columns: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in columns if name)


def _choices(record: Record, columns: Sequence[str]) -> Choices | None:
    texts = [tidy(record.others.get(name, "")) for name in columns]
    if record.fault or not record.cells.get("answer") or not any(texts):
        return None
    if len(columns) > 1:
        return Choices(columns, texts)
    listed = _parsed(texts[0])
    if isinstance(listed, dict):
        listed = {str(letter).lower(): text for letter, text in listed.items()}
        listed = [listed.get(letter, []) for letter in ascii_lowercase[: len(listed)]]
    is_list = isinstance(listed, list) and len(listed) > 1
    if is_list and all(isinstance(text, str | int | float | None) for text in listed):
        return Choices(columns, ["" if text is None else tidy(str(text)) for text in listed])
    return Choices(columns, re.split(r"[,;|/#]|(?<=\d) (?=\d)", texts[0]), is_ordered=False)


def _parsed(cell: str) -> Any:
    """A cell as JSON, or in Python's notation as pandas saves a list. None if it is neither."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            return parse(cell)
    return None


def _chosen(record: Record, choices: Choices, lead_of_letters: int) -> Record:
    accepted = listed_answers(record.cells.get(ALSO_ACCEPTED) or "[]") or []
    try:
        answer, *others = (
            _meant(answer, choices, lead_of_letters)
            for answer in (record.cells["answer"], *filter(None, accepted))
        )
    except LogitbankError as error:
        lead = "if these columns are not choices, rename them; otherwise the choices are in"
        return replace(record, fault=f"{lead} {_named(choices.columns)}, and {error}")
    more = {ALSO_ACCEPTED: as_json(others)} if others else {}
    return replace(record, cells=record.cells | {"answer": answer} | more)


def _meant(answer: str, choices: Choices, lead_of_letters: int) -> str:
    """The text of the choice that the answer means.

    `lead_of_letters` is how many more of the table's answers are letters than are texts.
    """
    pointer, spelled = _pointer(answer), choices.spelled(answer)
    pointed = choices.by_letter.get(pointer, "")
    if spelled and pointed and not lead_of_letters and answer_name(spelled) != answer_name(pointed):
        raise LogitbankError(
            f"the answer {answer!r} is the letter of one and the text of another; write the "
            "text as the answer, and take the choices out"
        )
    if spelled and not (pointer and lead_of_letters > 0):
        return spelled
    names_letters = (marks := _marks(answer)) and all(map(choices.has_place, marks))
    if pointed or not (pointer or names_letters or lead_of_letters > 0):
        return pointed or answer
    if pointer.isdigit():
        raise LogitbankError(
            f"the answer {answer} may count them from 0 or from 1; make each number a letter, "
            "as `import table` does with --value answer:0=A or --value answer:1=A"
        )
    cause = "is not the letter of one" if choices.is_ordered else "needs them as a JSON list"
    raise LogitbankError(f"the answer {answer!r} {cause}; or write its text as the answer")


def _pointer(answer: str) -> str:
    """The letter or digit, if that is all that the answer says."""
    found = POINTER.fullmatch(tidy(answer.lower().replace("_", " ")))
    return found[1] if found else ""


def _marks(answer: str) -> str:
    """Each letter or digit by which the answer may point at a choice."""
    return _pointer(answer) or "".join(LETTERS.findall(answer)).lower()


def _lettered(text: str) -> tuple[str, str]:
    """The letter that the text starts with, and the rest. Both are empty if there is none."""
    found = LETTERED.fullmatch(text)
    return (found[1].lower(), found[2]) if found else ("", "")
