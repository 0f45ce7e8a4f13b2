"""Questions that bring a text encoder's features with them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import question_key
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.device import send


class Question(str):
    """A question's text with its features. As a `str`, it lets methods ignore the features."""

    features: Tensor


class TracedQuestion(Sequence[str]):
    """Questions inside `vmap` or an export's graph, where they can be tensors but no text."""

    def __init__(self, hashed: Tensor, features: Tensor) -> None:
        self.hashed, self.features = hashed, features

    def __len__(self) -> int:
        return len(self.hashed)

    def __getitem__(self, position: object) -> Any:
        raise RuntimeError("only the hashed words and the features of a question can be traced")


def with_features(
    texts: Sequence[str], known: Mapping[str, Values], device: torch.device
) -> list[str]:
    """The texts with their features from `known`, which is empty without a text encoder."""
    if not known:
        return list(texts)
    questions = {text: Question(text) for text in texts}
    if absent := [text for text in questions if question_key(text) not in known]:
        raise LogitbankError(
            f"The question {absent[0]!r} has no cached features. Run `logitbank cache-features` "
            "for this task. A method that asks old questions must list them in `held_questions`."
        )
    values = np.array([known[question_key(text)] for text in questions], np.float32)
    for question, features in zip(questions.values(), send(values, device), strict=True):
        question.features = features
    return [questions[text] for text in texts]


def questions_of(
    rows: Sequence[Row], known: Mapping[str, Values], device: torch.device
) -> list[str]:
    """`with_features` for rows. A VLM's state depends on the image too, and has the row's key."""
    texts = [row.question for row in rows]
    if not (rows and rows[0].key in known):
        return with_features(texts, known, device)
    questions = [Question(text) for text in texts]
    values = send(np.array([known[row.key] for row in rows], np.float32), device)
    for question, features in zip(questions, values, strict=True):
        question.features = features
    return list(questions)


def question_features(questions: Sequence[str]) -> Tensor:
    """The text encoder's features of these questions, as rows × `question_width`."""
    if isinstance(questions, TracedQuestion):
        return questions.features
    features = [question.features for question in questions if isinstance(question, Question)]
    if len(features) < len(questions):
        raise LogitbankError(
            "The student reads a text encoder's features, and was given plain text. Set "
            "`features.text_encoder`. In a method, pass the texts through `self.dataset.questions`."
        )
    return torch.stack(features)
