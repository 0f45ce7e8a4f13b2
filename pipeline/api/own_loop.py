"""For a training loop of the user's own: teachers' logits with each item, and the loss."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.matrix import unpacked
from logitbank.cache.store import Store
from logitbank.pipeline.data.rows import Row, answer_name, as_stored
from logitbank.pipeline.data.text import counted
from logitbank.pipeline.settings import DistillSettings

if TYPE_CHECKING:
    from torch import Tensor


class WithLogits:
    """Any map-style dataset, whose item n becomes `(item, logits)`, with one more for each store.

    `rows[n]` is the row, or the row's key, that item n shows. The stores are unpacked once into
    the bank, so they may be larger than memory, and any number of `DataLoader` workers can read.
    """

    def __init__(
        self,
        dataset: Any,
        rows: Sequence[Row | str],
        *stores: Store | Path | str,
        answers: Sequence[str] | None = None,
        array: str = "logits",
        bank: Path | str | None = None,
    ) -> None:
        """The logits are in the order of `answers`, or else of each store's own labels."""
        if len(dataset) != len(rows) or not stores:
            raise LogitbankError(
                f"Give one row for each of the dataset's {len(dataset):,} items, and a store. "
                f"You gave {counted(len(rows), 'row')} and {counted(len(stores), 'store')}."
            )
        keys, opened = [row if isinstance(row, str) else row.key for row in rows], Bank(bank)
        opened.require_writable()
        self.dataset = dataset
        self._teachers = [
            unpacked(store, store.positions(keys), _labels(store, answers), array, opened.root)
            for store in (given if isinstance(given, Store) else Store(given) for given in stores)
        ]

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Any, ...]]:
        """The items of a batch, which a `DataLoader` asks for at once."""
        from torch import from_numpy

        if batched := getattr(self.dataset, "__getitems__", None):
            items = batched(indices)
        else:
            items = [self.dataset[index] for index in indices]
        logits = (map(from_numpy, teacher[np.array(indices)]) for teacher in self._teachers)
        return list(zip(items, *logits, strict=True))


def _labels(store: Store, answers: Sequence[str] | None) -> list[str]:
    """The store's labels for these answers. A classifier or a table has its own spellings."""
    if answers is None:
        return list(store.labels)
    spelled = {answer_name(label): label for label in store.teacher.get("answers") or ()}
    return as_stored((spelled.get(answer_name(a), a) for a in map(str, answers)), store.labels)


def distillation_loss(
    student: "Tensor", teacher: "Tensor", temperature: float = 2.0, scale: bool = True
) -> "Tensor":
    """The mean over rows of the soft cross-entropy. `scale` multiplies it by the temperature²."""
    from logitbank.pipeline.training import losses

    if student.shape != teacher.shape:
        raise LogitbankError(
            f"The student's logits are {tuple(student.shape)}, and the teacher's "
            f"{tuple(teacher.shape)}. Give both over the same rows and answers."
        )
    settings = DistillSettings(temperature=temperature, scale_by_temperature=scale)
    return losses.distillation_loss(student, teacher.to(student.device), settings).mean()
