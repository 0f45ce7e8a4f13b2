"""The shapes in which a table is saved as JSON, each brought down to rows with named fields."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data import chat_records
from logitbank.pipeline.data.cells import SPLIT_NAMES
from logitbank.pipeline.data.conversations import ASSISTANT
from logitbank.pipeline.data.images import IMAGE_SUFFIXES
from logitbank.pipeline.data.rows import tidy

Fields = dict[str, Any]


@dataclass(frozen=True)
class Unreadable:
    """Stands for a cell whose value cannot be told."""

    reason: str


def record_lists(document: Any, required: Collection[str]) -> list[list[Any]]:
    """Each list of records that the document may stand for. The header will tell which."""
    if not isinstance(document, dict):
        return [document if isinstance(document, list) else [document]]
    if isinstance(document.get("columns"), list) and _all(document.get("data"), list):
        return [[dict(zip(document["columns"], row, strict=False)) for row in document["data"]]]
    if len(lacking(document, required)) < len(required):
        return [_by_column(document) or [document]]
    lists = {key: value for key, value in document.items() if _all(value, dict)}
    if len(splits := [key for key in lists if key.lower() in SPLIT_NAMES]) > 1 or (
        splits and SPLIT_NAMES[splits[0].lower()] != "train"
    ):
        return [[{"split": key, **record} for key in splits for record in lists[key]]]
    keyed = [
        {_name_of(key): key, **record}
        for key, value in document.items()
        for record in ([value] if isinstance(value, dict) else lists.get(key, ()))
    ]
    is_keyed = not lists or "key" in required or all(_name_of(key) == "image" for key in lists)
    return [keyed] if is_keyed else list(lists.values())


def rows_in(record: Fields, required: Collection[str]) -> Iterator[Fields]:
    """The record itself, unless its questions are in a conversation or a list within it."""
    if not (absent := lacking(record, required)):
        yield record
        return
    for name, inner in record.items():
        if _all(inner, dict) and len(lacking(inner[0], absent)) < len(absent):
            outer = {own: value for own, value in record.items() if own != name}
            yield from (outer | row for row in inner)
            return
    yield from _exchanges(record) if chat_records.has_turns(record) else [record]


def lacking(record: Mapping[str, Any], required: Collection[str]) -> list[str]:
    absent = [name for name in required if name not in record]
    names = {tidy(name).lower() for name in record} if absent else ()
    return [name for name in absent if name not in names]


def _all(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, kind) for v in value)


def _name_of(key: str) -> str:
    return "image" if PurePosixPath(key).suffix.lower() in IMAGE_SUFFIXES else "key"


def _by_column(document: Fields) -> list[Fields]:
    """As pandas writes a table: each column a list, or an object with the rows' numbers."""
    columns = list(document.values())
    if _all(columns, list):
        if len(set(map(len, columns))) > 1:
            raise LogitbankError("its columns are lists of different lengths")
        return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    if _all(columns, dict):
        keys = dict.fromkeys(key for column in columns for key in column)
        return [{name: column.get(key) for name, column in document.items()} for key in keys]
    return []


def _exchanges(record: Fields) -> Iterator[Fields]:
    """A row for each question and its reply."""
    spent = (*chat_records.TURN_FIELDS, *chat_records.IMAGE_FIELDS)
    rest = {name: value for name, value in record.items() if name not in spent}
    try:
        turns = chat_records.turns_of(record)
    except LogitbankError as error:
        unusable = Unreadable(f"in a conversation that cannot be used: {error}")
        yield rest | {"image": "", "question": unusable, "answer": ""}
        return
    images: list[Any] = []
    for asked, reply in pairwise(turns):
        images += [part.image for part in asked.parts if isinstance(part, chat_records.Shown)]
        if reply.role == ASSISTANT:
            several = Unreadable(f"one of {len(images)}, and a row has only one")
            image = several if len(images) > 1 else next(iter(images), "")
            question, answer = (
                " ".join(part for part in turn.parts if isinstance(part, str))
                for turn in (asked, reply)
            )
            yield rest | {"image": image, "question": question, "answer": answer}
