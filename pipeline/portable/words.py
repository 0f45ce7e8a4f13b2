"""The words of a question."""

import re

UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
# Thai, Japanese and Chinese put no spaces between words, so each character counts as one.
WORD = re.compile(rf"[^\W{UNSPACED}]+|\S")


def words_of(text: str) -> list[str]:
    return WORD.findall(text.lower())
