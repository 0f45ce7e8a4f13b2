"""Questions as hashed words. There is no vocabulary to outgrow, or to carry old text in."""

import zlib
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from logitbank.pipeline.portable.words import words_of
from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.students.questions import TracedQuestion

BUCKETS = 4096
PIECES = 16


class Questions(tuple[str, ...]):
    """Texts whose hashed words are at hand."""

    hashed: Tensor


class QuestionTable:
    """A task's questions, hashed once and kept on the device."""

    def __init__(self, texts: Sequence[str], device: torch.device) -> None:
        distinct = {text: n for n, text in enumerate(dict.fromkeys(texts))}
        self._texts, self._hashed = texts, hashed_words(list(distinct), device).int()
        self._entries = send([distinct[text] for text in texts], device)

    def some(self, positions: Sequence[int], on_device: Tensor) -> Questions:
        questions = Questions(self._texts[n] for n in positions)
        longest = max(len(_question(text)) for text in questions)
        questions.hashed = self._hashed[self._entries[on_device], :longest].long()
        return questions


def hashed_words(questions: Sequence[str], device: torch.device) -> Tensor:
    """The buckets of the questions' words, as rows × words × pieces, padded with 0."""
    if isinstance(questions, Questions | TracedQuestion):
        return questions.hashed
    return send(pad_sequence([_question(text) for text in questions], batch_first=True), device)


def bucket_of(word: str) -> int:
    """The bucket of the whole word, which is the first of its pieces."""
    return _pieces(word)[0]


@lru_cache(maxsize=2**16)
def _question(question: str) -> Tensor:
    # Made outside inference mode, as training may take the same tensor from the cache.
    with torch.inference_mode(False):
        return torch.tensor([_pieces(word) for word in words_of(question) or ["?"]])


def _pieces(word: str) -> list[int]:
    """The buckets of a word and its trigrams, so that an unseen word lands near similar ones."""
    marked = f"<{word}>"
    pieces = [marked, *(marked[n : n + 3] for n in range(len(word)))][:PIECES]
    buckets = [1 + zlib.crc32(piece.encode()) % (BUCKETS - 1) for piece in pieces]
    return buckets + [0] * (PIECES - len(buckets))
