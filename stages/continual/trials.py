"""Running a project with other params, in a folder of its own. The bank serves what it has."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from logitbank.cache.bank import Bank
from logitbank.cache.files import scratch_in
from logitbank.pipeline.data.rows import Row, in_split
from logitbank.pipeline.data.task import Task
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.settings import checked
from logitbank.stages.continual import graph
from logitbank.stages.continual.frozen import require_frozen_settings
from logitbank.stages.continual.params import ContinualParams, TaskParams
from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.continual.step import StepStage, steps_of


class WithoutTestRows(ContinualProject):
    def withheld(self, task: TaskParams) -> list[Row]:
        return in_split(super().scanned(task).rows, "test")

    def scanned(self, task: TaskParams) -> Task:
        whole = super().scanned(task)
        return replace(whole, rows=[row for row in whole.rows if row.split != "test"])


@dataclass(frozen=True)
class Trial:
    """It can be sent to a worker."""

    root: Path
    bank: Bank
    params: ContinualParams
    kind: type[ContinualProject] = ContinualProject
    takes_every_core: bool = False

    @classmethod
    def of(
        cls,
        project: ContinualProject,
        document: Any,
        kind: type[ContinualProject] = ContinualProject,
    ) -> "Trial":
        """`document` takes the place of params.yaml. What is wrong with it is refused now."""
        params, is_free = checked(ContinualParams, document), project.workers().is_free
        trial = cls(project.root.resolve(), project.bank, params, kind, is_free)
        tried = trial._project()
        tried.require_known_names()
        require_frozen_settings(tried.params, tried.options, tried.frozen)
        return trial

    @contextmanager
    def run(self, skipped: Collection[str] = ()) -> Iterator[ContinualProject]:
        """The project, once each step's stages have run, but for the `skipped` commands."""
        project = self._project()
        frozen = [step.folder for step in steps_of(project) if step.frozen]
        self.bank.require_writable()
        # In the bank, where `retire` finds what a killed run has left.
        with scratch_in(self.bank.root, "trial") as project.work:
            for folder in frozen:
                (project.work / folder.name).symlink_to(folder)
            for stage in project.stages:
                if isinstance(stage, StepStage) and not (stage.frozen or stage.command in skipped):
                    stage.run()
            yield project

    def _project(self) -> ContinualProject:
        workers = Workers(None if self.takes_every_core else 1)
        return self.kind(self.params, graph.stages, self.root, self.bank, workers)
