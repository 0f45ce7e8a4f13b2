"""The teacher seam: a `TeacherSpec` identifies a teacher, and loads the `Teacher` that scores.

A new kind of teacher subclasses both in one file, and overrides only the defaults that do not
suit it. One line in `MODEL_KINDS`, in scoring/teacher_choice.py, lets users name it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from logitbank.cache.digests import DigestMemo
from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import digest
from logitbank.cache.shortlist import Known
from logitbank.cache.values import Values
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.model_files import Location, ModelFiles, short_name
from logitbank.pipeline.vlm.adapters.adapter import Adapter

if TYPE_CHECKING:
    from logitbank.pipeline.vlm.images import ImageEmbeddings

# By image key: what a vision tower gave for the images that it had to encode in one call.
TowerOutput = Mapping[str, "ImageEmbeddings"]


class Teacher(ABC):
    """A loaded teacher. It knows nothing of storage."""

    # Whether it has `score_lacking`, which can rule answers out without scoring them.
    can_search: ClassVar[bool] = False

    @abstractmethod
    def score(self, rows: Sequence[Row], answers: Sequence[str]) -> Values:
        """Rows × answers. A cell does not depend on the other rows and answers of the call."""

    def score_with_tower(
        self, rows: Sequence[Row], answers: Sequence[str]
    ) -> tuple[Values, TowerOutput]:
        """The same scores, and the vision tower's output if the spec has a `tower`."""
        return self.score(rows, answers), {}

    def score_lacking(
        self, rows: Sequence[Row], answers: Sequence[str], known: Known
    ) -> tuple[Values, Values, TowerOutput]:
        """V, infinite where not needed; each row's floor under those cells; the tower's output."""
        raise NotImplementedError

    def expect(self, rows: Sequence[Row]) -> None:
        """Hear of the rows to come, so that their images can be read ahead."""
        return


@dataclass(frozen=True)
class TeacherRequest:
    """A model as a user named it, with the settings that go with the name."""

    model: str
    prompt: str | None = None
    precision: str = "float32"
    memo: DigestMemo | None = None
    pinned: Callable[[str], str] = str  # gives a peft adapter's base its commit
    image_tokens: int | None = None

    @cached_property
    def location(self) -> Location | None:
        """The model's folder or place on the hub, or None for an adapter that we tuned."""
        if Adapter.is_at(self.model):
            return None
        if Path(self.model).expanduser().is_file():
            raise LogitbankError(
                f"{self.model} is a file, and cannot teach as it is. For a table of logits, name "
                "the store that `logitbank import-scores` makes of it. For weights, name a "
                "transformers model's folder, or a Python file whose `load()` loads them."
            )
        return Location.find(self.model)

    @cached_property
    def files(self) -> ModelFiles | None:
        """The files of a whole transformers model, or None for any adapter."""
        if not self.location or self.location.has_only_adapter():
            return None
        return ModelFiles.at(self.location, self.memo)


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


@dataclass(frozen=True)
class Unmoved:
    """The cells that a correction leaves as they were: those whose row and answer both pass."""

    row: Callable[[Row], bool]
    answer: Callable[[str], bool]


@dataclass(frozen=True)
class Tower:
    """A vision tower whose output is banked, so that any prompt or adapter can reuse it."""

    name: str
    fingerprint: str


@dataclass(frozen=True)
class Fitting:
    """What must be computed before a teacher can score: frozen states, and fitted heads on them."""

    images: "TeacherSpec"  # gives each image's patches
    prompts: "TeacherSpec | None"  # gives each row's state after the prompt
    patches: int
    rows: Sequence[Row]
    rows_by_head: Sequence[Sequence[Row]]
    epochs: int
    word_order: bool
    by_frame: bool
    box_weight: float
    # Gives the teacher that can score, from the heads' folders and the features file of its rows.
    finished: Callable[[Sequence[Path], Path], "TeacherSpec"]


class TeacherSpec(ABC):
    """A teacher that is not loaded yet. It is cheap to make, and can be sent to a worker."""

    # Whether it can score any image, and not only those whose features it was given.
    reads_images: ClassVar[bool] = True
    # Whether `check` must pass before any new cell is stored, as for code that we cannot vouch for.
    needs_check: ClassVar[bool] = False
    # Whether it has `token_counts`, which its stores then hold.
    counts_tokens: ClassVar[bool] = False

    @classmethod
    def requested(cls, request: TeacherRequest) -> Self | None:
        """The teacher that the user asks for, or None if the model is of another kind."""
        return None

    @classmethod
    def expected_description(cls, request: TeacherRequest) -> dict[str, Any]:
        """The entries of `description` that the request gives away, without any file being read."""
        return {"name": short_name(request.model)}

    @property
    @abstractmethod
    def name(self) -> str:
        """What people call it. It does not decide the scores."""

    @property
    @abstractmethod
    def recipe(self) -> dict[str, Any]:
        """All that decides the scores, as JSON, with its `kind`."""

    @abstractmethod
    def load(self) -> Teacher: ...

    @property
    def fingerprint(self) -> str:
        return digest(self.recipe)

    @property
    def fingerprints(self) -> list[str]:
        """Those of all the banked cells that it may use, which `gc` must keep."""
        return [self.fingerprint]

    @property
    def description(self) -> dict[str, Any]:
        """What a store or a features file records of it."""
        return {"name": self.name, **self.recipe}

    @property
    def quantity(self) -> str:
        """What a cell holds: `logits`, `loss` for V, or an encoder's `patches` or `question`."""
        return "logits"

    @property
    def answers(self) -> Sequence[str] | None:
        """The only answers that it can score, or None if it can score any."""
        return None

    @property
    def call_size(self) -> CallSize:
        return CallSize(rows=32, gpu_rows=128, answers=2**31)

    @property
    def tolerance(self) -> float:
        """The mean difference that rounding alone can leave between two machines' scores."""
        return 0.02

    @property
    def tuned_adapter(self) -> Adapter | None:
        """The adapter that we tuned for it, which knows the rows that it was tuned on."""
        return None

    @property
    def stored_at(self) -> Path | None:
        """The store that already holds its scores, if it computes nothing."""
        return None

    @property
    def fitting(self) -> Fitting | None:
        return None

    @property
    def tower(self) -> Tower | None:
        return None

    def with_embeddings(self, embeddings: Mapping[str, Values]) -> Self:
        """The teacher that takes its `tower`'s output from here, by image key, where it can."""
        return self

    def fitted_on(self, rows: Sequence[Row]) -> Self:
        """The teacher as it is for a task with these training rows, on which it may be fitted."""
        return self

    def saved_in(self, folder: Path) -> Self:
        """The teacher with its bulk in this folder, so that it is not sent with each job."""
        return self

    def check(self, rows: Sequence[Row], answers: Sequence[str]) -> None:
        """Raise, with the reason, if it cannot score these. It is cheap beside scoring them."""
        return

    def token_counts(self, answers: Sequence[str]) -> dict[str, int]:
        """The number of tokens in each answer."""
        raise NotImplementedError

    def unmoved(self) -> Unmoved | None:
        """The cells that its recipe's corrections left alone, if any: see runtime/processors.py."""
        return None
