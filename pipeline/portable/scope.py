"""A student's *scope*: the images and questions of its tasks, and its temperature on each.

Outside it the student abstains, as its probabilities there can be as high as anywhere.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from .answer import Answer
from .known_images import Floats, KnownImages
from .known_questions import KnownQuestions, gist
from .words import words_of

UNKNOWN_IMAGE = "unknown kind of image"
UNKNOWN_QUESTION = "unknown question"
MISMATCH = "question not learnt on this kind of image"


@dataclass(frozen=True)
class TaskScope:
    """One task's part. Where its images or questions are not known, it accepts any."""

    images: KnownImages | None
    questions: KnownQuestions | None
    temperature: float

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(
            KnownImages.from_record(record["images"]) if "images" in record else None,
            KnownQuestions(**record["questions"]) if "questions" in record else None,
            record.get("temperature", 1.0),
        )

    def strangeness(self, mean_patches: Floats) -> Floats:
        """For each image, its distance from the task's as a share of the limit."""
        if not self.images:
            return np.ones(len(mean_patches))
        return self.images.distances(mean_patches) / self.images.limit

    def accepts(self, questions: Sequence[str]) -> list[bool]:
        known = {text: not self.questions or self.questions.accepts(text) for text in {*questions}}
        return [known[text] for text in questions]


class Scope:
    def __init__(self, record: Mapping[str, Any]) -> None:
        """`record` is a JSON object. With an empty one, the student answers everything."""
        self.record = record
        self.tasks = [TaskScope.from_record(task) for task in record.get("tasks", [{}])]
        listed = (task.questions.listed for task in self.tasks if task.questions)
        self.questions = list(dict.fromkeys(text for texts in listed for text in texts))
        self._by_gist: dict[tuple[str, ...], list[str]] = {}
        for text in self.questions:
            self._by_gist.setdefault(gist(text), []).append(text)

    @property
    def is_whole(self) -> bool:
        """False if a release that kept no scope taught it a task. It then refuses nothing."""
        return all(task.questions for task in self.tasks)

    @property
    def takes_free_text(self) -> bool:
        """Whether it answers questions that it does not list."""
        return any(not t.questions or t.questions.least_share is not None for t in self.tasks)

    def wording(self, question: str) -> str:
        """The question as it was trained, if it is a listed one in other words."""
        same = self._by_gist.get(gist(question), [])
        if len(same) > 1:
            # They may have been taught different answers, so only the very words can choose.
            same = [text for text in same if _bare(text) == _bare(question)]
        return same[0] if same and question not in same else question

    def judge(
        self, logits: Floats, mean_patches: Floats, questions: Sequence[str]
    ) -> tuple[Floats, list[str]]:
        """Each row's calibrated probabilities, and its reason to abstain, which may be empty."""
        # These three are tasks × rows.
        strangeness = np.array([task.strangeness(mean_patches) for task in self.tasks])
        has_image = strangeness <= 1
        has_question = np.array([task.accepts(questions) for task in self.tasks])
        reasons = np.select(
            [(has_image & has_question).any(0), ~has_image.any(0), ~has_question.any(0)],
            ["", UNKNOWN_IMAGE, UNKNOWN_QUESTION],
            MISMATCH,
        )
        # A row's task is the one with the nearest images, of those that know its question.
        nearest = np.lexsort([strangeness, ~has_question], axis=0)[0]
        temperatures = np.array([task.temperature for task in self.tasks])[nearest]
        return softened(logits, temperatures[:, None]), reasons.tolist()

    def answers(
        self,
        names: Sequence[str],
        logits: Floats,
        mean_patches: Floats,
        questions: Sequence[str],
        abstain: bool = True,
    ) -> list[Answer]:
        """`judge`, as an `Answer` for each row. `names` are the answers of the logits' columns."""
        chances, reasons = self.judge(logits, mean_patches, questions)
        return [
            Answer(dict(zip(names, row, strict=True)), reason if abstain else "")
            for row, reason in zip(chances.tolist(), reasons, strict=True)
        ]


def _bare(question: str) -> list[str]:
    return [word for word in words_of(question) if word.isalnum()]


def softened(logits: Floats, temperature: Floats | float) -> Floats:
    """The softmax of each row at a temperature."""
    weights = np.exp((logits - logits.max(1, keepdims=True)).astype(float) / temperature)
    return weights / weights.sum(1, keepdims=True)
