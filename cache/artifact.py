"""What every output has in common: it checks itself, guards its path, and can join a bank."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, Self

from logitbank.cache.bank import Bank
from logitbank.cache.errors import DamageError
from logitbank.cache.files import holds_only, require_replaceable

log = logging.getLogger(__name__)


class Artifact(ABC):
    """A store, a features file or a trained model."""

    noun: ClassVar[str]  # as in "this is not a store"
    # For one that is a folder, every name that it can hold.
    members: ClassVar[frozenset[str]] = frozenset()

    @abstractmethod
    def __init__(self, path: Path | str) -> None:
        """Read its description. Raises `DamageError` if that is damaged."""

    @classmethod
    @abstractmethod
    def is_at(cls, path: Path) -> bool:
        """Whether one of this kind is there, however damaged."""

    @abstractmethod
    def problems(self) -> Iterator[DamageError]:
        """Each damaged file, beyond its description."""

    @abstractmethod
    def add_to(self, bank: Bank, origin: str, only: Collection[str] | None = None) -> None:
        """Give the bank whatever it lacks of this. `origin` says which rows it was made from.

        If some may be another task's, `only` has the keys of those that are of this origin.
        """

    def verify(self) -> None:
        if problem := next(self.problems(), None):
            raise problem

    @classmethod
    def whole(cls, path: Path) -> Self | None:
        """The one at `path`, or None if it is absent or damaged."""
        if not path.exists():
            return None
        try:
            found = cls(path)
            found.verify()
        except DamageError as problem:
            log.warning("Passing over %s that is damaged: %s", cls.noun, problem.finding)
            return None
        return found

    @classmethod
    def adopt(
        cls, path: Path, bank: Bank, origin: str = "", only: Collection[str] | None = None
    ) -> None:
        """Bank what is whole at `path`. It may have come from another machine."""
        if bank.writable and cls.is_at(path):
            with suppress(DamageError):
                cls(path).add_to(bank, origin, only)

    @classmethod
    def require_room(cls, path: Path) -> None:
        """Raise unless `path` is free, or holds one of this kind and nothing else."""
        is_ours = cls.is_at(path) and (path.is_file() or holds_only(path, cls.members))
        require_replaceable(path, cls.noun, is_ours)
