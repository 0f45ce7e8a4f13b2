"""What is asked of a language model that writes, wherever it runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from logitbank.cache.values import Reply
from logitbank.pipeline.data.rows import Row

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Request:
    tokens: int = 256
    temperature: float = 0
    image: Row | None = None  # goes with the last message
    # Whether these whole lines of a reply that was cut off hold what was asked for.
    suffices: Callable[[str], object] | None = None


class Refusal(Reply):
    """The empty reply to a request that a server turned down for what it holds."""


class Client(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def recipe(self) -> object:
        """All that decides its replies, as JSON."""

    @property
    def takes_images(self) -> bool: ...

    def reply(self, messages: Messages, request: Request) -> Reply: ...
