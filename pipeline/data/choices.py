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
from logitbank.pipeline.data.cells import ALSO_ACCEPTED, listed_answers, squashed
from logitbank.pipeline.data.rows import answer_name, grouped, tidy
from logitbank.pipeline.data.table import Record, as_json

# Not `answer_1`, which is as often the first of several people's answers.
ONE_CHOICE = re.compile(
    r"(?:|op|ans|answer)[a-z]|\w*(?:choice|option|opt|alternative|candidate|选项)s?(?:[a-z]|\d)"
)
ALL_CHOICES = re.compile(r"\w*(?:choices|options|alternatives|candidates|选项)(?:list)?")
# `B`, `(b)`, `B.`, `option B` or `2`.
POINTER = re.compile(r"(?:(?:option|choice|answer):? ?)?[(\[]?([a-z]|\d)[)\].:]?")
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
        """Letters are cut off only if every choice starts with its own, as `E. coli` may not."""
        pairs = zip(ascii_lowercase if self.is_ordered else "", self.texts, strict=False)
        listed = {letter: text for letter, text in pairs if text}
        parts = [_lettered(text) for text in listed.values()]
        return dict(parts) if sorted(dict(parts)) == list(listed) else listed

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
    if not (columns := _choice_columns(list(records[0].others))):
        _require_no_other_choices(records)
        return list(records)
    offered = [_choices(record, columns) for record in records]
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


def _choice_columns(names: Sequence[str]) -> list[str]:
    """A column for each choice, in order, or else the one that lists them all.

    A letter that has no column gets an empty name, so that the others keep their places.
    """
    single = [name for name in names if ONE_CHOICE.fullmatch(squashed(name))]
    for stem, alike in grouped(single, lambda name: squashed(name)[:-1]).items():
        by_end = {squashed(name)[-1]: name for name in alike}
        for order in ("0123456789" if "0" in by_end else "123456789", ascii_lowercase):
            columns = [by_end.get(end, "") for end in order]
            # Bare letters name other things too, as `q` and `a` or `x` and `y` do.
            columns = columns if stem else list(takewhile(bool, columns))
            if sum(map(bool, columns)) > 1:
                return columns
    return [name for name in names if ALL_CHOICES.fullmatch(squashed(name))][:1]


def _require_no_other_choices(records: Sequence[Record]) -> None:
    """Columns that end in the answers' letters may be choices under a name that is not known."""
    letters = {_pointer(r.cells["answer"]) for r in records if r.cells.get("answer")}
    names = [name for name in records[0].others if re.search(r"[\W_][a-z]\W?$", name)]
    for alike in grouped(names, lambda name: squashed(name)[:-1]).values():
        is_keyed = len(letters) > 1 and letters <= {squashed(name)[-1] for name in alike}
        # Each of several readers' grades is a letter itself.
        if is_keyed and not any(_pointer(r.others[name]) for r in records for name in alike):
            raise LogitbankError(
                f"The answers are the letters of the columns {_named(alike)}. If those are "
                "choices, name them `choice_a` and so on. If not, take them out."
            )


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
    return Choices(columns, re.split(r"[,;|/#]", texts[0]), is_ordered=False)


def _parsed(cell: str) -> Any:
    """From JSON, or from Python's notation, in which pandas saves a list. None if neither."""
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
        return replace(record, fault=f"the choices are in {_named(choices.columns)}, and {error}")
    more = {ALSO_ACCEPTED: as_json(others)} if others else {}
    return replace(record, cells=record.cells | {"answer": answer} | more)


def _meant(answer: str, choices: Choices, lead_of_letters: int) -> str:
    """`lead_of_letters` is how many more of the table's answers are letters than are texts."""
    pointer, spelled = _pointer(answer), choices.spelled(answer)
    pointed = choices.by_letter.get(pointer, "")
    if spelled and pointed and not lead_of_letters and answer_name(spelled) != answer_name(pointed):
        raise LogitbankError(
            f"the answer {answer!r} is the letter of one and the text of another; write the "
            "text as the answer, and take the choices out"
        )
    if spelled and not (pointer and lead_of_letters > 0):
        return spelled
    if pointed or not (pointer or lead_of_letters > 0):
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


def _lettered(text: str) -> tuple[str, str]:
    """The letter that the text starts with, and the rest. Both are empty if there is none."""
    found = LETTERED.fullmatch(text)
    return (found[1].lower(), found[2]) if found else ("", "")
