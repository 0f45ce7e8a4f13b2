"""The split that the name of a folder, a file or a list speaks of."""

import re

from logitbank.pipeline.data.cells import SPLIT_NAMES, squashed
from logitbank.pipeline.data.rows import UNLABELLED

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


def split_of_folder(name: str) -> str | None:
    found = SPLIT_FOLDER.fullmatch(squashed(name))
    return (found[1] or SHORT_NAMES[found[2]]) if found else None


def splits_in(name: str) -> set[str]:
    """Those that its words may stand for. `vqa_test_v2` has one, and `holdout` has two."""
    words = [word.lower() for word in WORD.findall(SPACED_HOLDOUT.sub("holdout", name))]
    found = {s for word in words for s in WORDS.get(word) or filter(None, [split_of_folder(word)])}
    return {UNLABELLED} if UNLABELLED in found else found
