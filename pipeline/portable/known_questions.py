"""What a task's questions are like. It holds the text of none that could single out an image."""

import re
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from .words import words_of

# Two questions that differ only by these are the same question.
ABOUT_THE_IMAGE = re.compile(r"\b(in|on|of) (this|the) (image|frame|picture|photo)\b")
JOINING_MARKS = re.compile(r"(?<=[^\W\d])[-_](?=[^\W\d])|['\u2019]s\b")
FILLERS = frozenset(
    {"the", "is", "are", "please", "currently", "now", "here", "being", "located"}
    | {"?", ".", ",", "!", "\uff1f", "\u3002"}
)
# These stand in questions on any subject, and so say nothing of whether it is the task's.
FUNCTION_WORDS = frozenset(
    """a an this that these those was were be been do does did can could you your i me we what who
    where when why how there it its of in on at to for from by with and or any many much image
    picture frame see seen shown like""".split()  # noqa: SIM905
)
FRAGMENT_LETTERS, HASH_BUCKETS = 4, 2**16


@lru_cache(maxsize=4096)
def gist(question: str) -> tuple[str, ...]:
    """The words that decide what is asked, in their order."""
    text = ABOUT_THE_IMAGE.sub(" ", JOINING_MARKS.sub(" ", " ".join(question.lower().split())))
    return tuple("what" if w == "which" else w for w in words_of(text) if w not in FILLERS)


def fragments(question: str) -> list[int]:
    """The hashed runs of four letters in the question's subject, which a new word may share."""
    words = gist(question)
    marked = [f"<{word}>" for word in [w for w in words if w not in FUNCTION_WORDS] or words]
    return [
        _hashed(word[start : start + FRAGMENT_LETTERS])
        for word in marked
        for start in range(max(1, len(word) - FRAGMENT_LETTERS + 1))
    ]


def gist_hash(question: str) -> int:
    return _hashed(" ".join(gist(question)))


def _hashed(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace")) % HASH_BUCKETS


@dataclass(frozen=True)
class KnownQuestions:
    listed: Sequence[str]  # those that were asked of several images
    # A task with a fixed set of questions has this: the `gist_hash` of each of its rarer ones.
    rarer: Collection[int] = ()
    # One in free text has these: the fragments of its questions, and the share of an unlisted
    # question's fragments that must be among them.
    fragments: Collection[int] = ()
    least_share: float | None = None

    def accepts(self, question: str) -> bool:
        if self.is_listed(question):
            return True
        if self.least_share is None:
            return gist_hash(question) in self.rarer
        return self.share_known(question) >= self.least_share

    def is_listed(self, question: str) -> bool:
        return gist(question) in self._gists

    def share_known(self, question: str) -> float:
        found = fragments(question)
        return sum(fragment in self._fragments for fragment in found) / max(1, len(found))

    @cached_property
    def _gists(self) -> set[tuple[str, ...]]:
        return set(map(gist, self.listed))

    @cached_property
    def _fragments(self) -> set[int]:
        return set(self.fragments)
