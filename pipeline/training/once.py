"""Training something once. The result is kept in the bank, under a digest of what decides it."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Generic, TypeVar

from logitbank.cache.artifact import TrainedModel
from logitbank.cache.bank import Bank
from logitbank.cache.files import publishing, remove

Model = TypeVar("Model", bound=TrainedModel)


class TrainedOnce(ABC, Generic[Model]):
    """The training of a student, an adapter or a grounding model."""

    result: type[Model]

    @property
    @abstractmethod
    def key(self) -> str:
        """A digest of all that decides the result, and of nothing else."""

    @abstractmethod
    def train(self, out: Path, bank: Bank) -> dict[str, Any]:
        """Write the tensors into the folder `out`, and return the model's description."""

    def kept(self, *folders: Path) -> Model | None:
        """The result, if one of these folders has it whole."""
        models = filter(None, map(self.result.whole, folders))
        return next((model for model in models if model.run == self.key), None)

    def finished(self, bank: Bank) -> Model:
        """The result in the bank, trained now if it is not there."""
        folder = bank.run(self.key)
        with bank.claim(self.key):
            if kept := self.kept(folder):
                return kept
            bank.require_writable()
            with publishing(folder) as draft:
                draft.mkdir()
                self.result.describe(draft, {"run": self.key, **self.train(draft, bank)})
            remove(bank.unfinished(self.key))
            return self.result(folder)
