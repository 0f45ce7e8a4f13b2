"""The teacher seam."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row


class Teacher(Protocol):
    """One that reads images may also have `expect(rows)`, to be told of the rows to come.

    One that can rule answers out unscored has `score_lacking` too, as the fast scorers do.
    """

    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        """Rows × answers. A cell does not depend on the other rows and answers of the call."""


@dataclass(frozen=True)
class CallSize:
    """How much to ask of a teacher at once: enough to be fast, little enough to lose in a crash."""

    rows: int
    gpu_rows: int
    answers: int = 4096
    # Fewer rows go into a call that has more answers than this.
    usual_answers: int = 2**31
    # A frame is kept whole up to this many rows, even where that is more than `rows`.
    frame_rows: int = 32

    def rows_for(self, answers: int, on_gpu: bool) -> int:
        rows = self.gpu_rows if on_gpu else self.rows
        return max(1, min(rows, rows * self.usual_answers // answers))


class TeacherSpec(Protocol):
    """A teacher that is not loaded yet. It is cheap to make, and can be sent to a worker."""

    @property
    def recipe(self) -> dict[str, Any]:
        """All that decides the scores, as JSON. Its digest is the teacher's fingerprint."""

    @property
    def name(self) -> str:
        """What people call it. It does not decide the scores."""

    @property
    def quantity(self) -> str:
        """`loss` if the scores are V, else `logits`."""

    @property
    def call_size(self) -> CallSize: ...

    @property
    def tolerance(self) -> float:
        """The mean difference that rounding alone can leave between two machines' scores."""

    @property
    def reads_images(self) -> bool:
        """Whether it can score any image, and not only those whose features it was given."""

    def load(self) -> Teacher: ...


@dataclass(frozen=True)
class Unmoved:
    """A correction leaves a cell's value as it was if both its row and its answer pass."""

    row: Callable[[Row], bool]
    answer: Callable[[str], bool]


@runtime_checkable
class Correctable(TeacherSpec, Protocol):
    """A teacher whose recipe may have corrections: see `runtime/processors.py`."""

    def unmoved(self) -> Unmoved | None:
        """Which cells have the values that they had without those. None if no cell has."""


class FrozenTeacher(TeacherSpec, Protocol):
    """A teacher that a user can name: anything but the encoder and the past students."""

    @property
    def answers(self) -> Sequence[str] | None:
        """The only answers that it can score, or None if it can score any."""

    def check(self, rows: Sequence[Row], answers: Sequence[str]) -> None:
        """Raise, with the reason, if it cannot score these. It is cheap beside scoring them."""
