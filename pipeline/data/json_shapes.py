"""The shapes in which a table is saved as JSON, each brought down to rows with named fields."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data import chat_records
from logitbank.pipeline.data.conversations import ASSISTANT
from logitbank.pipeline.data.images import IMAGE_SUFFIXES
from logitbank.pipeline.data.rows import tidy
from logitbank.pipeline.data.split_names import splits_in

Fields = dict[str, Any]
# Beside a list of records, these may say which split all of them are.
SPLIT_FIELDS = ("split", "subset", "dataset_type", "data_subtype")


@dataclass(frozen=True)
class Unreadable:
    """Stands for a cell whose value cannot be told."""

    reason: str


def record_lists(document: Any, required: Collection[str]) -> list[list[Any]]:
    """Each list of records that the document may stand for. The header will tell which."""
    if not isinstance(document, dict) or _is_annotated(document):
        return [document if isinstance(document, list) else [document]]
    if document and all(_name_of(key) == "image" and _is_label(v) for key, v in document.items()):
        return [[{"image": image, "answer": label} for image, label in document.items()]]
    if isinstance(document.get("columns"), list) and _all(document.get("data"), list):
        return [[dict(zip(document["columns"], row, strict=False)) for row in document["data"]]]
    if len(lacking(document, required)) < len(required):
        return [_by_column(document) or [document]]
    lists = {key: value for key, value in document.items() if _all(value, dict)}
    tables = {key: own for key, own in lists.items() if _is_table(own, required)}
    if any(splits_in(key) - {"train"} for key in tables):
        return [[_in_split(key, record) for key, own in tables.items() for record in own]]
    if tables and "key" not in required:
        said = (document.get(name) for name in SPLIT_FIELDS)
        held_out = next((s for s in said if isinstance(s, str) and splits_in(s) - {"train"}), "")
        return [
            [_in_split(held_out, r) for r in own] if held_out else own for own in tables.values()
        ]
    keyed = [
        {_name_of(key): key, **record}
        for key, value in document.items()
        for record in ([value] if isinstance(value, dict) else lists.get(key, ()))
    ]
    # Lists of which no record is a whole row are no one table, as with `questions` and `answers`.
    is_keyed = len(lists) == len(document) and (
        "image" in map(_name_of, lists) or any(_is_table([record], required) for record in keyed)
    )
    return [keyed if is_keyed or not lists else max(lists.values(), key=len)]


def _is_table(records: list[Fields], required: Collection[str]) -> bool:
    return any(not lacking(row, required) for own in records[:20] for row in rows_in(own, required))


def _in_split(name: str, record: Fields) -> Fields:
    """A name that is no one split stays as it is, for the user to be asked about."""
    split = min(splits) if len(splits := splits_in(name)) == 1 else name
    # A training list may hold validation rows.
    return {"split": split, **record} if split == "train" else {**record, "split": split}


def rows_in(record: Fields, required: Collection[str]) -> Iterator[Fields]:
    """The record itself, unless its questions are in a conversation or a list within it."""
    if not (absent := lacking(record, required)):
        yield record
        return
    if _is_annotated(record):
        yield _annotated_row(record)
        return
    # A list with only answers in it is one row's, as when several people gave one each.
    inner = {
        name: value
        for name, value in record.items()
        if _all(value, dict)
        and len(absent) - len(lacking(value[0], absent)) >= min(2, len(required))
    }
    outer = {name: value for name, value in record.items() if name not in inner}
    shared = {name: value for name, value in outer.items() if name.lower() in required}
    if inner:
        yield from (outer | row | shared for rows in inner.values() for row in rows)
    elif chat_records.has_turns(record):
        yield from _exchanges(record, next(iter(required)))
    else:
        yield record


def lacking(record: Mapping[str, Any], required: Collection[str]) -> list[str]:
    absent = [name for name in required if name not in record]
    names = {tidy(name).lower() for name in record} if absent else ()
    return [name for name in absent if name not in names]


def _all(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, kind) for v in value)


def _is_label(value: Any) -> bool:
    return not (isinstance(value, dict) or _all(value, dict))


def _is_annotated(record: Fields) -> bool:
    """Whether it is a task as Label Studio exports it."""
    return isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)


def _annotated_row(record: Fields) -> Fields:
    """The task's data, and what people entered in each control: a list, if they differ.

    Skipped annotations and a model's predictions are no answers.
    """
    entered: dict[str, list[Any]] = {}
    for annotation in _objects_in(record["annotations"]):
        for result in _objects_in(not annotation.get("was_cancelled") and annotation.get("result")):
            if isinstance(value := result.get("value"), dict):
                said = value.get(str(result.get("type")), value.get("text"))
                values = entered.setdefault(str(result.get("from_name")), [])
                values += said if isinstance(said, list) else [said]
    cells = {k: v[0] if v.count(v[0]) == len(v) else v for k, v in entered.items() if v}
    return {"id": record.get("id"), **record["data"], **cells}


def _objects_in(value: Any) -> list[Fields]:
    return value if _all(value, dict) else []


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


def _exchanges(record: Fields, column: str) -> Iterator[Fields]:
    """A row for each question and its reply, with its image in `column`."""
    spent = (*chat_records.TURN_FIELDS, *chat_records.IMAGE_FIELDS, column)
    rest = {name: value for name, value in record.items() if name.lower() not in spent}
    named = next(({"image": own} for name, own in record.items() if name.lower() == column), {})
    try:
        turns = chat_records.turns_of(record | named)
    except LogitbankError as error:
        unusable = Unreadable(f"in a conversation that cannot be used: {error}")
        yield rest | {column: "", "question": unusable, "answer": ""}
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
            yield rest | {column: image, "question": question, "answer": answer}
