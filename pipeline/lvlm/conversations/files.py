"""Files of conversations. They are written as Qwen-VL's or LLaVA's JSON."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import write_bytes
from logitbank.pipeline.data.conversations import (
    ASSISTANT,
    SYSTEM,
    USER,
    Conversation,
    Turn,
    images_in,
)
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.tables import cells
from logitbank.pipeline.data.tables.chat_records import LLAVA_MARK, Shown, turns_of
from logitbank.pipeline.data.task import ImageKeys
from logitbank.pipeline.data.text import json_values

LLAVA_ROLES = {USER: "human", ASSISTANT: "gpt", SYSTEM: SYSTEM}


def read_conversations(file: Path, images: Path | None, bank: Bank) -> list[Conversation]:
    """A file's conversations, in any layout. Images are relative to `images`, or to the file."""
    records = [value for _, value in json_values(file)]
    if not records:
        raise LogitbankError(f"{file} is empty.")
    if len(records) == 1 and isinstance(records[0], list):
        records = records[0]
    folder, conversations = (images or file.parent).resolve(), []
    with bank.digests(folder) as digests:
        keys = ImageKeys(folder, digests)

        def image_at(path: str) -> Row:
            if "://" in path:
                raise LogitbankError(f"the image {path} is a URL; download it, and give its path")
            path = path.strip().replace("\\", "/")
            if not os.path.isfile(folder / path):  # noqa: PTH113 - for overlong names
                raise LogitbankError(f"the image {path} is not in {folder}; name its folder")
            key, signature = keys.with_signature(path)
            return Row(folder, path, key, "", split="all", signature=signature)

        for number, record in enumerate(records, 1):
            try:
                conversations.append(_conversation(record, str(number), image_at))
            except LogitbankError as error:
                raise LogitbankError(f"{file}, record {number}: {error}.") from None
    return conversations


def _conversation(record: Any, number: str, image_at: Callable[[str], Row]) -> Conversation:
    def part_of(part: str | Shown) -> str | Row:
        return part if isinstance(part, str) else image_at(str(part.image))

    turns = [Turn(turn.role, tuple(map(part_of, turn.parts))) for turn in turns_of(record)]
    split = str(record.get("split") or "").strip()
    return Conversation(
        str(record.get("id", number)),
        tuple(turns),
        str(record.get("type") or "conversation"),
        cells.split_of({"split": split} if split else {}) or "",
        str(record.get("labelled_by") or ""),
        tuple(str(record.get("row_keys") or "").split()),
    )


def as_json(conversations: Sequence[Conversation], layout: str, images: Path) -> bytes:
    records = [_record(conversation, layout, images.resolve()) for conversation in conversations]
    return json.dumps(records, indent=1, ensure_ascii=False).encode() + b"\n"


def write_conversations(
    file: Path, conversations: Sequence[Conversation], layout: str, images: Path | None
) -> None:
    """Write the file, unless a different one is there, which may have been corrected by hand."""
    content = as_json(conversations, layout, images or file.parent)
    if file.exists() and not (file.is_file() and file.read_bytes() == content):
        raise LogitbankError(f"{file} exists, and holds something else. Choose another --out.")
    write_bytes(file, content)


def _record(conversation: Conversation, layout: str, images: Path) -> dict[str, Any]:
    def path_of(row: Row) -> str:
        return Path(os.path.relpath(row.path, images)).as_posix()

    def lines(turn: Turn) -> Iterator[str]:
        for part in turn.parts:
            if isinstance(part, str):
                yield part
            elif layout == "llava":
                yield LLAVA_MARK
            else:
                yield f"Picture {next(numbers)}: <img>{path_of(part)}</img>"

    numbers, record = count(1), dict[str, Any](id=conversation.name)
    if layout == "llava" and (paths := [path_of(row) for row in images_in(conversation.turns)]):
        record["image"] = paths if len(paths) > 1 else paths[0]
    roles = LLAVA_ROLES if layout == "llava" else {}
    record["conversations"] = [
        {"from": roles.get(turn.role, turn.role), "value": "\n".join(lines(turn))}
        for turn in conversation.turns
    ]
    notes = {
        "type": conversation.kind,
        "split": conversation.split,
        "labelled_by": conversation.labelled_by,
    }
    notes["row_keys"] = " ".join(conversation.rows)
    return record | {name: note for name, note in notes.items() if note}
