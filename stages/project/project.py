"""A project of either kind: its params, its bank and its stages."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from logitbank.cache.bank import Bank, default_bank, project_home
from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.teacher_choice import find_teacher
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.stages.project.params import ProjectParams
from logitbank.stages.project.pins import pinned
from logitbank.stages.project.provenance import Provenance
from logitbank.stages.project.stage import Stage

Params = TypeVar("Params", bound=ProjectParams)


@dataclass(eq=False)
class Project(Generic[Params]):
    """A folder with a params.yaml. Making one runs none of the user's code, and changes nothing."""

    params: Params
    graph: Callable[[Any], Iterable[Stage]]  # gives a project of this kind its stages, in order
    root: Path = field(default_factory=Path)
    # From the command line, in place of the usual ones.
    given_bank: Bank | Path | None = None
    given_workers: Workers | None = None

    def __post_init__(self) -> None:
        # Finding a hub model asks the hub, so each is found once.
        pins = partial(pinned, root=self.root)
        self.find_vlm = cache(partial(VlmSpec.find, pinned=pins))
        self.find_teacher = cache(partial(find_teacher, pinned=pins))

    def task_folders(self) -> dict[str, Path]:
        """By name, the tasks that stages may read and that `retire` may have to trace."""
        return {}

    def plots(self) -> dict[str, dict[str, str]]:
        """The plots of dvc.yaml, by the file that each is drawn from."""
        return {}

    def unused_sections(self) -> set[str]:
        """The sections of params.yaml that nothing reads, and that `init` does not write out."""
        return set()

    def migrate(self) -> list[str]:
        """Update a params.yaml of an earlier release. Returns the settings that it gained."""
        return []

    def require_migrated(self) -> None:
        """Refuse a params.yaml that needs `migrate`."""

    def require_known_names(self) -> None:
        """Check the names in params.yaml that only the user's code can tell."""

    def with_params(self, params: Params) -> Self:
        return replace(self, params=params)

    @property
    def stages(self) -> Sequence[Stage]:
        # Not kept: a cycle of references would hold the bank's lease after the last use.
        return list(self.graph(self))

    def stage(self, command: str, step: int | None = None) -> Stage:
        """The stage of this command and step. It is refused if it is missing or frozen."""
        candidates = [stage for stage in self.stages if stage.command == command]
        stage = next((stage for stage in candidates if stage.number == step), None)
        if not candidates:
            raise LogitbankError(
                f"This project has no stage `{command}`. Give a TASK if the command takes one, "
                "or go to another project."
            )
        if not stage:
            first, last = candidates[0].number, candidates[-1].number
            raise LogitbankError(f"There is no step {step}: `{command}` has {first} to {last}.")
        if stage.frozen:
            raise LogitbankError(f"Step {step} is frozen: it would need a retired task's rows.")
        return stage

    @cached_property
    def bank(self) -> Bank:
        """The project's bank.

        The two note each other, so that `gc` can spare the project and `retire` can clean the bank.
        """
        if isinstance(self.given_bank, Bank):
            return self.given_bank
        home = project_home().resolve()
        root = Path(self.given_bank or default_bank()).expanduser().resolve()
        if str(root) in Provenance.of(home).banks and not root.exists():
            raise LogitbankError(
                f"The bank that the project used at {root} is not there. Plug it in. If it has "
                "been destroyed, make an empty folder there, and a new one is started."
            )
        bank = Bank(root)
        if os.access(home, os.W_OK):
            with Provenance.editing(home) as provenance:
                provenance.add_bank(bank, home)
                provenance.add_tasks(self.task_folders())
        else:
            bank.serve(home)
        return bank

    def locate(self, name: str) -> str:
        """A name in params.yaml as a path that exists, or else as a pinned hub model.

        An experiment's copy lacks untracked files, so the project's real folder is tried too.
        """
        for base in (self.root, project_home()) if self.root == Path() else (self.root,):
            if (found := base / Path(name).expanduser()).exists():
                return str(found)
        return pinned(name, self.root)

    def workers(self) -> Workers:
        compute = self.params.compute
        return self.given_workers or Workers(compute.workers, compute.scheduler)
