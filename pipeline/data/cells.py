"""The meaning of the cells in a task's table."""

import json
import math
import re
import unicodedata

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data import limits
from logitbank.pipeline.data.rows import UNLABELLED, Box, answer_name, tidy

REQUIRED = ("image", "question", "answer")
CORNERS = ("x1", "y1", "x2", "y2")
ALSO_ACCEPTED = "also_accepted"
OPTIONAL = ("split", "group", ALSO_ACCEPTED, *CORNERS)
# Read from among the other columns, since some tables keep their split under this name.
TYPE = "type"
ID_COLUMNS = ("question_id", "qid", "id")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
BOOLEANS = {
    **dict.fromkeys(("true", "yes", "y", "t", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "n", "f", "0", "0.0"), False),
}
NO_VALUE = ("", "na", "n/a", "nan", "null", "none")
NO_GROUP = (*NO_VALUE, "-", "?", "unknown")
# A thousand and more pixels, or a few with three decimals?
THOUSANDS_OR_DECIMALS = re.compile(r"[1-9],\d{3}")
# Where a model's prompt has its image, as LLaVA, Qwen-VL, Phi, Gemma, Pixtral and others write it.
IMAGE_MARK = re.compile(
    r"(?:Picture \d+: *)?<img>[^<>]*</img>|\[/?(?:img|image)\]|<\|vision_(?:start|end)\|>"
    r"|<[|/]?(?:start_of_|end_of_)?(?:image|img)[ _-]?(?:pad|placeholder|here|(\d+))?[|/]?>",
    re.IGNORECASE,
)
# A mark that the sentence goes on after, as in `What is in <image>?`, stands for words.
IMAGE_AS_WORDS = re.compile(
    rf"(?<=\w)(?:\s+(?:the|this))?\s+(?i:{IMAGE_MARK.pattern})+(?=\s*[?.,;:!']|\s+[a-z])"
)


def squashed(name: str) -> str:
    """One spelling for `Video ID`, `video_id` and `videoId`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).lower())


def image_of(cells: dict[str, str]) -> str:
    return cells["image"].replace("\\", "/")


def question_of(cells: dict[str, str]) -> str:
    if len(numbers := set(IMAGE_MARK.findall(cells["question"])) - {""}) > 1:
        raise LogitbankError(f"the question is about {len(numbers)} images, and a row has only one")
    question = tidy(IMAGE_MARK.sub(" ", IMAGE_AS_WORDS.sub(" the image", cells["question"])))
    return _limited("question", question, limits.QUESTION_CHARACTERS)


def answer_of(cells: dict[str, str]) -> str:
    if len(cells["answer"]) > 1 and cells["answer"].endswith("?") and "?" not in cells["question"]:
        raise LogitbankError(
            "the answer reads as the end of the question; put the whole question in double "
            "quotes, or end it with '?'"
        )
    return _limited("answer", answer_name(cells["answer"]), limits.ANSWER_CHARACTERS)


def also_accepted_of(cells: dict[str, str]) -> tuple[str, ...]:
    if not (text := cells.get(ALSO_ACCEPTED)):
        return ()
    if (listed := listed_answers(text)) is None:
        raise LogitbankError(f"{ALSO_ACCEPTED} must be a JSON list of text, or text with # between")
    return tuple(sorted({*map(answer_name, listed)} - {"", answer_name(cells.get("answer", ""))}))


def listed_answers(text: str) -> list[str] | None:
    """From a JSON list, or from text with `#` between the answers, as VQA-Med has."""
    try:
        listed = json.loads(text) if text.startswith("[") else text.split("#")
    except ValueError:
        return None
    # VQAv2 and VizWiz have a record for each person's answer.
    listed = [own.get("answer") if isinstance(own, dict) else own for own in listed]
    is_text = all(isinstance(answer, str | int | float) for answer in listed)
    return list(map(str, listed)) if is_text else None


def type_of(others: dict[str, str]) -> str:
    name = answer_name(others.get(TYPE, ""))
    return "" if name in SPLIT_NAMES else name


def id_of(others: dict[str, str]) -> str:
    return next((others[name] for name in ID_COLUMNS if name in others), "")


def split_of(cells: dict[str, str]) -> str | None:
    if "split" not in cells:
        return None
    if split := SPLIT_NAMES.get(cells["split"].lower()):
        return split
    raise LogitbankError(f"the split is {cells['split']!r}, and must be train, val or test")


def is_unlabelled(cells: dict[str, str]) -> bool:
    return cells.get("split", "").lower() in (UNLABELLED, "unlabeled")


def box_of(cells: dict[str, str]) -> Box | None:
    if all(cells.get(corner, "").lower() in NO_VALUE for corner in CORNERS):
        return None
    x1, y1, x2, y2 = (_number(corner, cells.get(corner, "")) for corner in CORNERS)
    if x2 < x1 or y2 < y1:
        raise LogitbankError("the box ends before it starts; give corners, not a width and height")
    return x1, y1, x2, y2


def _limited(name: str, text: str, limit: int) -> str:
    if not text:
        raise LogitbankError(f"the {name} is empty")
    if len(text) > limit:
        raise LogitbankError(f"the {name} has {len(text):,} characters, and the limit is {limit:,}")
    return text


def _number(corner: str, text: str) -> float:
    if THOUSANDS_OR_DECIMALS.fullmatch(text):
        readings = f"{text.replace(',', '')} or {text.replace(',', '.')}"
        raise LogitbankError(f"{corner} is {text!r}, which could be {readings}; write one of those")
    try:
        if math.isfinite(number := float(text.replace(",", "."))):
            return number
    except ValueError:
        pass
    raise LogitbankError(f"{corner} is {text!r}; a box needs four numbers, or four empty cells")
