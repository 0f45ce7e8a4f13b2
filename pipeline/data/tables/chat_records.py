"""A conversation as LLaVA, Qwen-VL, LLaMA-Factory and OpenAI's format record it in JSON."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.conversations import ASSISTANT, SYSTEM, USER
from logitbank.pipeline.data.images.stills import IMAGE_SUFFIXES
from logitbank.pipeline.data.rows import tidy

# The misspelling is in files of LLaVA-Med.
TURN_FIELDS = ("conversations", "messages", "conversatons")
IMAGE_FIELDS = ("image", "images", "img", "image_path", "img_path", "image_file", "image_name")
# As a folder of images for Hugging Face's `datasets` has them.
FILE_FIELDS = ("file_name", "file_names")
# The end of an image's name, within a value as Python prints it.
IMAGE_NAME = re.compile(f"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})['\"?]", re.IGNORECASE)
OTHER_MEDIA = {"video": "a video", "audio": "sound"}
ROLES = {"user": USER, "human": USER, "assistant": ASSISTANT, "gpt": ASSISTANT, "system": SYSTEM}
LLAVA_MARK = "<image>"
IMAGE_MARK = re.compile(r"((?:Picture \d+: *)?<img>.*?</img>|<image>)")


@dataclass(frozen=True)
class Shown:
    image: Any  # as the record has it: a path, or in Parquet the image itself


@dataclass(frozen=True)
class RecordedTurn:
    role: str
    parts: tuple[str | Shown, ...]


def has_turns(record: Mapping[str, Any]) -> bool:
    return any(isinstance(record.get(name), list) for name in TURN_FIELDS)


def turns_of(record: Any) -> list[RecordedTurn]:
    """The record's turns: a system turn if there is one, then user and assistant by turns."""
    said = _first(record, *TURN_FIELDS) if isinstance(record, dict) else None
    if not isinstance(said, list) or not all(isinstance(turn, dict) for turn in said):
        raise LogitbankError(
            "it needs `conversations`, a list of turns with `from` and `value`, or `messages` "
            "with `role` and `content`"
        )
    is_in_turns = re.search("<img>|'image(_url)?':", str(said))
    listed = _first(record, *IMAGE_FIELDS, *(() if is_in_turns else FILE_FIELDS)) or []
    waiting = [_shown(image) for image in (listed if isinstance(listed, list) else [listed])]
    # Beside an image, a `video` says only where the frame is from.
    if not (waiting or is_in_turns):
        _require_no_other_medium(name for name, value in record.items() if value)
        _require_no_other_image_key(record)
    turns = [_turn(turn, waiting) for turn in said]
    is_placed = any(isinstance(part, Shown) for turn in turns for part in turn.parts)
    if turns and turns[0].role == ASSISTANT:
        # A greeting, which Qwen-VL's own reader drops too.
        del turns[0]
    if isinstance(record.get(SYSTEM), str) and tidy(record[SYSTEM]):
        turns.insert(0, RecordedTurn(SYSTEM, (tidy(record[SYSTEM]),)))
    first = int(bool(turns) and turns[0].role == SYSTEM)
    roles = [turn.role for turn in turns[first:]]
    in_turn = all(one != other for one, other in pairwise(roles)) and SYSTEM not in roles
    if roles[:2] != [USER, ASSISTANT] or not in_turn:
        raise LogitbankError("the user and the assistant must take turns, at least one each")
    if waiting and is_placed:
        raise LogitbankError(f"it lists more images than it has {LLAVA_MARK} marks")
    turns[first] = RecordedTurn(USER, (*waiting, *turns[first].parts))
    return turns


def _first(record: Mapping[str, Any], *names: str) -> Any:
    return next((record[name] for name in names if record.get(name) not in (None, "", [])), None)


def _shown(image: Any) -> Shown:
    is_named = isinstance(image, dict) and not image.get("bytes")
    return Shown(_first(image, "url", "path") if is_named else image)


def _require_no_other_medium(names: Iterable[str]) -> None:
    for name, medium in product(names, OTHER_MEDIA):
        if name.removeprefix("input_").startswith(medium):
            raise LogitbankError(
                f"it is about {OTHER_MEDIA[medium]}, and only images can be shown; take the "
                "record out, or give it frames as its `images`"
            )


def _require_no_other_image_key(record: Mapping[str, Any]) -> None:
    """Refuse an image under an unknown key, as the record would be tuned on without it."""
    for name, value in record.items():
        if name not in (*TURN_FIELDS, SYSTEM) and IMAGE_NAME.search(repr(value)):
            raise LogitbankError(f"it names an image only in `{name}`; put that in the key `image`")


def _turn(turn: dict[str, Any], waiting: list[Shown]) -> RecordedTurn:
    speaker, content = _first(turn, "from", "role"), _first(turn, "value", "content")
    if (role := ROLES.get(str(speaker).strip().lower())) is None:
        raise LogitbankError(f"a turn is from {speaker!r}, not one of {', '.join(ROLES)}")
    pieces = content if isinstance(content, list) else [content]
    parts = [part for piece in pieces for part in _parts(piece, waiting)]
    if not parts:
        raise LogitbankError("a turn has no text as its `value` or `content`")
    if role != USER and any(isinstance(part, Shown) for part in parts):
        raise LogitbankError("only the user can show an image")
    return RecordedTurn(role, tuple(parts))


def _parts(piece: Any, waiting: list[Shown]) -> list[str | Shown]:
    if isinstance(piece, dict):
        kind = str(piece.get("type"))
        _require_no_other_medium([kind, *(name for name, value in piece.items() if value)])
        if image := _first(piece, "image", "image_url", "url", "path"):
            return [_shown(image)]
        piece = LLAVA_MARK if kind == "image" else piece.get("text")
    # Counts are often saved as numbers.
    lines = str(piece).splitlines() if type(piece) in (str, int, float) else []
    text = "\n".join(map(tidy, lines))
    _require_no_other_medium(name for name in OTHER_MEDIA if f"<{name}>" in text)
    parts: list[str | Shown] = []
    for n, part in enumerate(IMAGE_MARK.split(text)):
        if n % 2 == 0:
            parts += filter(None, [part.strip()])
        elif part != LLAVA_MARK:
            parts.append(Shown(part.partition("<img>")[2].removesuffix("</img>")))
        elif waiting:
            parts.append(waiting.pop(0))
        else:
            raise LogitbankError(
                f"it has more {LLAVA_MARK} marks than it lists images; list them in the key `image`"
            )
    return parts
