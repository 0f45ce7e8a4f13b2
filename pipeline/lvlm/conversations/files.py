"""Conversations as Qwen-VL's and LLaVA's JSON."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import count, pairwise
from pathlib import Path
from typing import Any

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import write_bytes
from logitbank.pipeline.data import cells
from logitbank.pipeline.data.conversations import (
    ASSISTANT,
    SYSTEM,
    USER,
    Conversation,
    Turn,
    images_in,
)
from logitbank.pipeline.data.rows import Row, tidy
from logitbank.pipeline.data.task import ImageKeys
from logitbank.pipeline.data.text import read_text

ROLES = {"user": USER, "human": USER, "assistant": ASSISTANT, "gpt": ASSISTANT, "system": SYSTEM}
LLAVA_ROLES = {USER: "human", ASSISTANT: "gpt", SYSTEM: SYSTEM}
LLAVA_MARK = "<image>"
IMAGE_MARK = re.compile(r"((?:Picture \d+: *)?<img>.*?</img>|<image>)")


def read_conversations(file: Path, images: Path | None, bank: Bank) -> list[Conversation]:
    """Either layout. Images are relative to the folder `images`, or else to the file's own."""
    try:
        records = json.loads(read_text(file))
    except ValueError as error:
        raise LogitbankError(f"{file} is not JSON ({error}). It must be one list.") from None
    if not isinstance(records, list):
        raise LogitbankError(f"{file} must be one JSON list, with a record for each conversation.")
    folder, conversations = (images or file.parent).resolve(), []
    with bank.digests(folder) as digests:
        keys = ImageKeys(folder, digests)

        def image_at(path: str) -> Row:
            if "://" in path:
                raise LogitbankError(f"the image {path} is a URL; download it, and give its path")
            path = path.strip().replace("\\", "/")
            if not os.path.isfile(folder / path):  # noqa: PTH113 - for overlong names
                raise LogitbankError(f"the image {path} is not in {folder}; name its folder")
            return Row(folder, path, keys.of(path), "", split="all")

        for number, record in enumerate(records, 1):
            try:
                conversations.append(_conversation(record, str(number), image_at))
            except LogitbankError as error:
                raise LogitbankError(f"{file}, record {number}: {error}.") from None
    return conversations


def _conversation(record: Any, number: str, image_at: Callable[[str], Row]) -> Conversation:
    said = record.get("conversations") if isinstance(record, dict) else None
    if not isinstance(said, list) or not all(isinstance(turn, dict) for turn in said):
        raise LogitbankError("it needs `conversations`, a list of turns with `from` and `value`")
    listed = record.get("image") or []
    waiting = [image_at(str(path)) for path in (listed if isinstance(listed, list) else [listed])]
    turns = [_turn(turn, waiting, image_at) for turn in said]
    if turns and turns[0].role == ASSISTANT:
        # A greeting, which Qwen-VL's own reader drops too.
        del turns[0]
    first = int(bool(turns) and turns[0].role == SYSTEM)
    roles = [turn.role for turn in turns[first:]]
    in_turn = all(one != other for one, other in pairwise(roles)) and SYSTEM not in roles
    if roles[:2] != [USER, ASSISTANT] or not in_turn:
        raise LogitbankError("the user and the assistant must take turns, at least one each")
    if waiting and images_in(turns):
        raise LogitbankError(f"it lists more images than it has {LLAVA_MARK} marks")
    turns[first] = Turn(USER, (*waiting, *turns[first].parts))
    split = str(record.get("split") or "").strip()
    return Conversation(
        str(record.get("id", number)),
        tuple(turns),
        str(record.get("type") or "conversation"),
        cells.split_of({"split": split} if split else {}) or "",
        str(record.get("labelled_by") or ""),
        tuple(str(record.get("row_keys") or "").split()),
    )


def _turn(turn: dict[str, Any], waiting: list[Row], image_at: Callable[[str], Row]) -> Turn:
    role, value = ROLES.get(str(turn.get("from")).strip().lower()), turn.get("value")
    if role is None:
        raise LogitbankError(f"a turn is from {turn.get('from')!r}, not one of {', '.join(ROLES)}")
    # Counts are often saved as numbers.
    lines = str(value).splitlines() if type(value) in (str, int, float) else []
    text = "\n".join(map(tidy, lines)).strip()
    if not text:
        raise LogitbankError("a turn has no text as its `value`")
    parts: list[str | Row] = []
    for n, piece in enumerate(IMAGE_MARK.split(text)):
        if n % 2 == 0:
            parts += filter(None, [piece.strip()])
        elif role != USER:
            raise LogitbankError("only the user can show an image")
        elif piece != LLAVA_MARK:
            parts.append(image_at(piece.partition("<img>")[2].removesuffix("</img>")))
        elif waiting:
            parts.append(waiting.pop(0))
        else:
            raise LogitbankError(f"it has more {LLAVA_MARK} marks than its `image` lists")
    return Turn(role, tuple(parts))


def as_json(conversations: Sequence[Conversation], layout: str, images: Path) -> bytes:
    records = [_record(conversation, layout, images.resolve()) for conversation in conversations]
    return json.dumps(records, indent=1, ensure_ascii=False).encode() + b"\n"


def write_conversations(
    file: Path, conversations: Sequence[Conversation], layout: str, images: Path | None
) -> None:
    """The file may have been corrected by hand, so one that differs is never replaced."""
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
