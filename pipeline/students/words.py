"""Questions as hashed words. There is no vocabulary to outgrow, or to carry old text in."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from logitbank.pipeline.portable.words import BUCKETS, buckets_of, pieces_of
from logitbank.pipeline.runtime.device import send
from logitbank.pipeline.students.questions import TracedQuestion

# A student of the user's own takes `BUCKETS` from here.
__all__ = ["BUCKETS", "QuestionTable", "Questions", "bucket_of", "distinct_words", "hashed_words"]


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


def distinct_words(questions: Sequence[str], device: torch.device) -> tuple[Tensor, Tensor]:
    """`hashed_words` of each distinct question, and each row's place among those."""
    if isinstance(questions, TracedQuestion):
        return questions.hashed, torch.arange(questions.hashed.shape[0], device=device)
    places = {text: n for n, text in enumerate(dict.fromkeys(questions))}
    return hashed_words(list(places), device), send([places[text] for text in questions], device)


def bucket_of(word: str) -> int:
    """The bucket of the whole word, which is the first of its pieces."""
    return pieces_of(word)[0]


@lru_cache(maxsize=2**16)
def _question(question: str) -> Tensor:
    # Made outside inference mode, as training may take the same tensor from the cache.
    with torch.inference_mode(False):
        return torch.tensor(buckets_of(question))
