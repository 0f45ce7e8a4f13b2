"""The words of a question."""

import re
import unicodedata
import zlib

UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
# Thai, Japanese and Chinese put no spaces between words, so each character counts as one.
WORD = re.compile(rf"[^\W{UNSPACED}]+|\S")
BUCKETS = 4096
PIECES = 16


def tidy(text: str) -> str:
    """The text trimmed, with one form for each accent, and with runs of spaces made one."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def words_of(text: str) -> list[str]:
    return WORD.findall(text.lower())


def buckets_of(question: str) -> list[list[int]]:
    """The question as a student reads it: words × pieces."""
    return [pieces_of(word) for word in words_of(question) or ["?"]]


def pieces_of(word: str) -> list[int]:
    """The buckets of a word and its trigrams, so that an unseen word lands near similar ones."""
    marked = f"<{word}>"
    pieces = [marked, *(marked[n : n + 3] for n in range(len(word)))][:PIECES]
    buckets = [1 + zlib.crc32(piece.encode()) % (BUCKETS - 1) for piece in pieces]
    return buckets + [0] * (PIECES - len(buckets))
