"""What the cells of a task's table mean, and the split that a name speaks of."""

import json
import math
import re
import unicodedata

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import (
    MOST_ANSWER_CHARACTERS,
    MOST_QUESTION_CHARACTERS,
    UNLABELLED,
    Box,
    answer_name,
    tidy,
)

REQUIRED = ("image", "question", "answer")
CORNERS = ("x1", "y1", "x2", "y2")
ALSO_ACCEPTED = "also_accepted"
OPTIONAL = ("split", "group", ALSO_ACCEPTED, *CORNERS)
# Read from among the other columns, since some tables keep their split under this name.
TYPE = "type"
SEVERAL_LABELS = (
    'To ask about each of several labels, use `import table --question "Is the {label} in view?"`.'
)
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
SPLIT_FOLDER = re.compile(
    r"(?:images?|frames?|public|private)?(train|val|test)(?:ing|id|idate|idation)?"
    r"(?:(?:data)?set|data|images?|imgs?|frames?|\d{4}|[ab])?|images(tr|ts)"
)
SHORT_NAMES = {
    "tr": "train",
    "trn": "train",
    "va": "val",
    "te": "test",
    "ts": "test",
    "tst": "test",
}
# Held out, but to validate on or to test on?
HELD_OUT = ("holdout", "heldout", "eval", "evaluation")
SPACED_HOLDOUT = re.compile(r"h[eo]ld[ _-]?out", re.IGNORECASE)
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
WORDS = {
    **{word: {split} for word, split in SPLIT_NAMES.items()},
    **{word: {"test"} for word in ("testdev", "devtest", "testmini", "teststd", "testqa")},
    **{word: {"val", "test"} for word in HELD_OUT},
    **{word: {UNLABELLED} for word in (UNLABELLED, "unlabeled")},
    "trainval": {"train", "val"},
}


def squashed(name: str) -> str:
    """One spelling for `Video ID`, `video_id` and `videoId`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).lower())


def image_of(cells: dict[str, str]) -> str:
    return cells["image"].replace("\\", "/")


def question_of(cells: dict[str, str]) -> str:
    if len(numbers := set(IMAGE_MARK.findall(cells["question"])) - {""}) > 1:
        raise LogitbankError(f"the question is about {len(numbers)} images, and a row has only one")
    question = tidy(IMAGE_MARK.sub(" ", IMAGE_AS_WORDS.sub(" the image", cells["question"])))
    return _limited("question", question, MOST_QUESTION_CHARACTERS)


def answer_of(cells: dict[str, str]) -> str:
    if len(cells["answer"]) > 1 and cells["answer"].endswith("?") and "?" not in cells["question"]:
        raise LogitbankError(
            "the answer reads as the end of the question; put the whole question in double "
            "quotes, or end it with '?'"
        )
    return _limited("answer", answer_name(cells["answer"]), MOST_ANSWER_CHARACTERS)


def also_accepted_of(cells: dict[str, str]) -> tuple[str, ...]:
    if not (text := cells.get(ALSO_ACCEPTED)):
        return ()
    if (listed := listed_answers(text)) is None:
        raise LogitbankError(f"{ALSO_ACCEPTED} must be a JSON list of text, or text with # between")
    return tuple(sorted({*map(answer_name, listed)} - {"", answer_name(cells.get("answer", ""))}))


def listed_answers(text: str) -> list[str] | None:
    """The answers in a JSON list, or in text with `#` between them, as VQA-Med has."""
    try:
        listed = json.loads(text) if text.startswith("[") else text.split("#")
    except ValueError:
        return None
    # VQAv2 and VizWiz have a record for each person's answer.
    listed = [item.get("answer") if isinstance(item, dict) else item for item in listed]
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


def split_of_folder(name: str) -> str | None:
    found = SPLIT_FOLDER.fullmatch(squashed(name))
    return (found[1] or SHORT_NAMES[found[2]]) if found else None


def splits_in(name: str) -> set[str]:
    """The splits that a name's words may mean. `vqa_test_v2` has one, and `holdout` has two."""
    words = [word.lower() for word in WORD.findall(SPACED_HOLDOUT.sub("holdout", name))]
    found = {s for word in words for s in WORDS.get(word) or filter(None, [split_of_folder(word)])}
    return {UNLABELLED} if UNLABELLED in found else found


def only_split_in(name: str) -> str | None:
    """The split that the name's words mean, unless they mean none or several."""
    return splits.pop() if len(splits := splits_in(name)) == 1 else None
