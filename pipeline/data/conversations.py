"""A conversation about images. A row stands in for each image, and only names its file."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from logitbank.cache.keys import digest
from logitbank.pipeline.data.rows import Row

USER, ASSISTANT, SYSTEM = "user", "assistant", "system"
SHORT_ANSWER = "short answer"


@dataclass(frozen=True)
class Turn:
    role: str
    parts: tuple[str | Row, ...]

    @property
    def text(self) -> str:
        return " ".join(part for part in self.parts if isinstance(part, str))


@dataclass(frozen=True)
class Exchange:
    """All that has been said, and the reply to it that is wanted."""

    turns: tuple[Turn, ...]
    reply: str
    kind: str

    @classmethod
    def of(cls, row: Row, prompt: str) -> Self:
        return cls(asking(row, prompt), row.answer, SHORT_ANSWER)


@dataclass(frozen=True)
class Conversation:
    name: str
    turns: tuple[Turn, ...]
    kind: str = "conversation"
    split: str = ""
    labelled_by: str = ""
    rows: tuple[str, ...] = ()  # the keys of those that it was written from

    def exchanges(self) -> Iterator[Exchange]:
        for n, turn in enumerate(self.turns):
            if turn.role == ASSISTANT:
                yield Exchange(self.turns[:n], turn.text, self.kind)


def asking(row: Row, prompt: str) -> tuple[Turn, ...]:
    return (Turn(USER, (row, prompt.replace("{question}", row.question))),)


def images_in(turns: Iterable[Turn]) -> list[Row]:
    return [part for turn in turns for part in turn.parts if isinstance(part, Row)]


def content_of(turns: Sequence[Turn]) -> Any:
    """What the model is given, as JSON, with no path in it."""
    return [
        [turn.role, *([part.image_key] if isinstance(part, Row) else part for part in turn.parts)]
        for turn in turns
    ]


def subject_of(turns: Sequence[Turn]) -> str:
    """The first image's key, by which all that is said about one image is run together."""
    images = images_in(turns)
    return images[0].image_key if images else digest(content_of(turns[:1]))
