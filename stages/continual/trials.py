"""Running a project in folders of its own, with other settings, orders or folds."""

import math
import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import scratch_in
from logitbank.pipeline.data.check import require_no_leaks
from logitbank.pipeline.data.folds import folds_of
from logitbank.pipeline.data.rows import in_split
from logitbank.pipeline.data.task import Task
from logitbank.pipeline.data.text import counted
from logitbank.pipeline.report.results import Results
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.teachers.fitted import FITTED
from logitbank.stages.continual import graph
from logitbank.stages.continual.frozen_settings import read_params, require_frozen_settings
from logitbank.stages.continual.params import ContinualParams, TaskParams
from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.continual.results import gather_results
from logitbank.stages.continual.stages.report import set_up
from logitbank.stages.continual.step import StepStage, steps_of
from logitbank.stages.continual.teachers import teachers_of, transfer_teachers_of
from logitbank.stages.project.layout import WORK


@dataclass(frozen=True, eq=False)
class Trial:
    """One run of the project with other params. It holds only what can be sent to a worker."""

    root: Path
    bank: Bank
    params: ContinualParams
    kind: Callable[..., ContinualProject] = ContinualProject
    takes_every_core: bool = False

    @classmethod
    def of(
        cls,
        project: ContinualProject,
        document: Any,
        kind: Callable[..., ContinualProject] = ContinualProject,
    ) -> "Trial":
        """The trial in which `document` stands for params.yaml. A mistake is refused now."""
        params, is_free = read_params(document, project.root), project.workers().is_free
        trial = cls(project.root.resolve(), project.bank, params, kind, is_free)
        tried = trial.project()
        tried.require_known_names()
        require_frozen_settings(tried.params, tried.options, tried.frozen)
        return trial

    @contextmanager
    def run(self, skipped: Collection[str] = ()) -> Iterator[ContinualProject]:
        """The project, once each step's stages have run, but for the `skipped` commands."""
        self.bank.require_writable()
        # In the bank, where `retire` finds what a killed run has left.
        with scratch_in(self.bank.root, "trial") as scratch:
            project = self.project(scratch)
            for step in steps_of(project):
                if step.frozen:
                    step.folder.symlink_to(self.root / WORK / step.folder.name)
            for stage in project.stages:
                if isinstance(stage, StepStage) and not (stage.frozen or stage.command in skipped):
                    stage.run()
            yield project

    def project(self, work: Path | None = None) -> ContinualProject:
        workers = Workers(None if self.takes_every_core else 1)
        return self.kind(self.params, graph.stages, self.root, self.bank, workers, work)


def orders_of(tasks: int, count: int) -> list[tuple[int, ...]]:
    """The given order and its rotations, which put each task in each place, and then drawn ones."""
    if count > math.factorial(tasks):
        orders_there = counted(math.factorial(tasks), "order")
        raise LogitbankError(f"{counted(tasks, 'task has', 'tasks have')} only {orders_there}.")
    orders = dict.fromkeys(tuple((n + turn) % tasks for n in range(tasks)) for turn in range(tasks))
    chance = random.Random(0)
    while len(orders) < count:
        orders[tuple(chance.sample(range(tasks), tasks))] = None
    return list(orders)[:count]


def results_in_orders(project: ContinualProject, count: int) -> list[Results]:
    tasks, document = project.params.tasks, project.params.model_dump()
    if project.params.frozen_steps:
        raise LogitbankError("A task is retired, so the tasks cannot be learnt in another order.")
    trials = [
        Trial.of(project, document | {"tasks": [document["tasks"][n] for n in order]})
        for order in orders_of(len(tasks), count)
    ]
    return _results_of(project, trials)


@dataclass(eq=False, kw_only=True)
class InFold(ContinualProject):
    """The project as one fold of `cross-validate` runs it."""

    tasks: Mapping[str, Task]  # by name, with the fold's splits

    def scanned(self, task: TaskParams) -> Task:
        return self.tasks[task.name]


def results_in_folds(project: ContinualProject, count: int | None) -> list[Results]:
    params, trials = project.params, []
    if params.frozen_steps:
        raise LogitbankError("A task is retired, so the study cannot be run again in folds.")
    names = [task.name for task in params.tasks]
    for number, tasks in enumerate(folds_of([*map(project.scanned, params.tasks)], count), 1):
        in_fold = partial(InFold, tasks=dict(zip(names, tasks, strict=True)))
        trials.append(Trial.of(project, params.model_dump(), in_fold))
        try:
            require_no_leaks(tasks)
            _require_validation_rows(project, tasks)
            _require_fair_teachers(trials[-1].project())
        except LogitbankError as error:
            raise LogitbankError(
                f"In fold {number}, whose held-out groups are its test rows: {error}"
            ) from None
    return _results_of(project, trials)


def _require_validation_rows(project: ContinualProject, fold: Sequence[Task]) -> None:
    """Refuse a fold that takes from a task all the rows by which its best epoch is chosen."""
    for entry, task in zip(project.params.tasks, fold, strict=True):
        is_lost = in_split(project.scanned(entry).rows, "val") and not in_split(task.rows, "val")
        if is_lost and project.params.train.keep == "best":
            raise LogitbankError(
                f"{entry.name} has no validation rows left, as all their groups are held out, and "
                "`train.keep: best` needs some. Set it to `last`, or validate on more groups."
            )


def _require_fair_teachers(fold: ContinualProject) -> None:
    """Refuse a teacher that has learnt the fold's test rows, and that no fold can make again."""
    for step in (step.foreseen for step in steps_of(fold)):
        teachers = teachers_of(step) if fold.uses_vlm else []
        if "teachers" in fold.transfer_sources:
            teachers += transfer_teachers_of(step)
        for teacher in (teacher for teacher in teachers if not teacher.is_imported):
            # Making it ready refuses a model that was tuned on those rows.
            spec = teacher.ready.spec
            if spec.stored_at and (spec.recipe.get("kind") == FITTED or "adapter" in spec.recipe):
                raise LogitbankError(
                    f"{teacher.model} holds the scores of a teacher that was fitted or tuned, "
                    "perhaps on those rows. Name the model itself, and not its store."
                )


def _results_of(project: ContinualProject, trials: Sequence[Trial]) -> list[Results]:
    with project.workers() as workers:
        found = dict(workers.map(_results, trials))
    settings = set_up(project)
    return [replace(found[trial], set_up=settings) for trial in trials]


def _results(trial: Trial) -> Results:
    with trial.run() as project:
        return gather_results(project)
