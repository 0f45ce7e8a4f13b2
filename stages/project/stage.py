"""The record of a stage, by which dvc.yaml, `survey`, `plan`, `gc` and freezing go."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, TypeVar

from logitbank.cache.artifact import TrainedModel
from logitbank.cache.bank import Bank
from logitbank.cache.errors import DamageError
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.task import scan_task
from logitbank.pipeline.scoring.estimate import Estimate, Planner
from logitbank.pipeline.scoring.passes import HitCounts
from logitbank.pipeline.teachers.base import TeacherSpec
from logitbank.pipeline.versions import VERSIONS
from logitbank.stages.project.layout import INPUTS

Model = TypeVar("Model", bound=TrainedModel)
# Marks for DVC on a stage's outputs. With this one they are in Git, and not in DVC's cache.
IN_GIT = {"cache": False}
# The stage itself banks what the old output holds, and then replaces it. Left to DVC, a store
# that came by `dvc pull` would be deleted first, and a failed stage would leave nothing.
PERSIST = {"persist": True}


@dataclass
class Usage:
    """What a project needs of a bank: these teachers' cells on these rows, and all of `whole`."""

    bank: Bank
    teachers: set[str] = field(default_factory=set)
    rows: set[str] = field(default_factory=set)
    whole: set[str] = field(default_factory=set)  # runs, and teachers whose rows cannot be told
    lacks_rows: bool = False  # a task has rows that could not be read

    def add_rows(self, rows: Iterable[Row]) -> None:
        self.rows.update(key for row in rows for key in row.bank_keys)

    def add_task(self, folder: Path) -> None:
        task = scan_task(folder, self.bank)
        self.add_rows(task.with_unlabelled)
        self.lacks_rows |= bool(task.problems)

    def add_teacher(self, spec: TeacherSpec) -> None:
        self.teachers.update(spec.fingerprints)
        if adapter := spec.tuned_adapter:
            self.whole.add(adapter.run)
            self.rows.update(adapter.trained_images)

    def has_met(self, model: TrainedModel) -> bool:
        """Whether the model may have been trained on any of the rows added so far."""
        return self.lacks_rows or not self.rows.isdisjoint(model.trained_images)

    def banked(self, kind: type[Model]) -> Iterator[Model]:
        return models_in(kind, self.bank.kept("runs"))


def models_in(kind: type[Model], folders: Iterable[Path]) -> Iterator[Model]:
    for folder in filter(kind.is_at, sorted(folders)):
        with suppress(DamageError):
            yield kind(folder)


class Stage(ABC):
    """One stage of dvc.yaml. Making it, or asking for its files, runs none of the user's code."""

    command: ClassVar[str]  # as in `logitbank COMMAND`
    # The computations in `VERSIONS` that it does itself. A stage with none has no code stamp.
    computes: ClassVar[Sequence[str]] = ()
    params: Sequence[str] = ()  # the sections of params.yaml that it reads
    marks: ClassVar[Mapping[str, bool]] = {}
    always_runs: ClassVar[bool] = False
    number: int | None = None  # of its step
    frozen = False
    # What each teacher pass scored and reused, once it has run.
    hits: Sequence[HitCounts] = ()

    @property
    def name(self) -> str:
        return f"{self.command}-{self.number}" if self.number else self.command

    @property
    def code_stamp(self) -> Path:
        return INPUTS / "code" / f"{self.command}.json"

    def deps(self) -> list[Path]:
        """The stamps and the other stages' outputs that it reads."""
        return []

    @abstractmethod
    def outs(self) -> list[Path]: ...

    def metrics(self) -> list[Path]:
        """Its outputs that DVC compares between experiments."""
        return []

    def marks_of(self, out: Path) -> Mapping[str, bool]:
        return self.marks

    def stamps(self) -> dict[Path, object]:
        """What it reads from outside the graph, as JSON, by the file that is to have its digest.

        `survey` asks for these before any stage runs, so this is the place to refuse bad input.
        """
        if not self.computes:
            return {}
        return {self.code_stamp: [[VERSIONS[name] for name in self.computes], self.stamped()]}

    def stamped(self) -> object:
        """What goes into the code stamp beside the version numbers."""
        return None

    @abstractmethod
    def run(self) -> None: ...


class BankingStage(Stage):
    """A stage that keeps work in the bank. It must tell `plan` and `gc` what that work is."""

    marks: ClassVar[Mapping[str, bool]] = PERSIST

    @abstractmethod
    def plan(self, planner: Planner) -> Iterable[Estimate]:
        """What a run would do, whether or not the stages before this one have run."""

    @abstractmethod
    def keep(self, usage: Usage) -> None:
        """Add what it needs of the bank, without running any of the user's code."""
