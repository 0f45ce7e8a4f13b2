"""Running a project with other params, in folders of their own: `search` and `average-orders`."""

import json
import math
import random
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.files import scratch_in
from logitbank.pipeline.data.rows import Row, grouped, in_split
from logitbank.pipeline.data.task import Task
from logitbank.pipeline.data.text import read_lines
from logitbank.pipeline.report.results import Results
from logitbank.pipeline.runtime.workers import Workers
from logitbank.stages.continual import graph
from logitbank.stages.continual.frozen_settings import read_params, require_frozen_settings
from logitbank.stages.continual.params import ContinualParams, TaskParams
from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.continual.results import gather_results
from logitbank.stages.continual.stages.evaluate import Evaluate, scored
from logitbank.stages.continual.stages.report import set_up
from logitbank.stages.continual.step import StepStage, steps_of
from logitbank.stages.project.layout import PARAMS, WORK
from logitbank.stages.project.params import assigned, changed, load_yaml

# A change to these would not be compared on the same rows, or would be undone by the search.
FIXED = ("methods", "seeds", "demo", "compute")


class WithoutTestRows(ContinualProject):
    """The project as `search` runs it, so that test rows can choose nothing."""

    def withheld(self, task: TaskParams) -> list[Row]:
        return in_split(super().scanned(task).rows, "test")

    def scanned(self, task: TaskParams) -> Task:
        whole = super().scanned(task)
        return replace(whole, rows=[row for row in whole.rows if row.split != "test"])


@dataclass(frozen=True, eq=False)
class Trial:
    """One run of the project with other params. It holds only what can be sent to a worker."""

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
        """The trial in which `document` stands for params.yaml. A mistake is refused now."""
        params, is_free = read_params(document, project.root), project.workers().is_free
        trial = cls(project.root.resolve(), project.bank, params, kind, is_free)
        tried = trial._project()
        tried.require_known_names()
        require_frozen_settings(tried.params, tried.options, tried.frozen)
        return trial

    @contextmanager
    def run(self, skipped: Collection[str] = ()) -> Iterator[ContinualProject]:
        """The project, once each step's stages have run, but for the `skipped` commands."""
        self.bank.require_writable()
        # In the bank, where `retire` finds what a killed run has left.
        with scratch_in(self.bank.root, "trial") as scratch:
            project = self._project(scratch)
            for step in steps_of(project):
                if step.frozen:
                    step.folder.symlink_to(self.root / WORK / step.folder.name)
            for stage in project.stages:
                if isinstance(stage, StepStage) and not (stage.frozen or stage.command in skipped):
                    stage.run()
            yield project

    def _project(self, work: Path | None = None) -> ContinualProject:
        workers = Workers(None if self.takes_every_core else 1)
        return self.kind(self.params, graph.stages, self.root, self.bank, workers, work)


@dataclass(frozen=True, eq=False)
class Candidate:
    """Changes to params.yaml, and the methods whose mean accuracy judges them.

    The candidates that have the same methods make one contest.
    """

    methods: tuple[str, ...]
    changes: Mapping[str, Any]

    def __str__(self) -> str:
        return " ".join(f"{name}={json.dumps(value)}" for name, value in self.changes.items())


def grid(
    assignments: Sequence[str], methods: Sequence[str], listed: Sequence[str]
) -> list[Candidate]:
    """Every combination of NAME=A,B. Where all are options, each method has its own contest."""
    values = dict(assigned(assignment, "[{}]") for assignment in assignments)
    owners = {name: name.split(".")[1] for name in values if name.startswith("options.")}
    if methods and (absent := set(owners.values()) - set(methods)):
        raise LogitbankError(f"The options of {min(absent)} need --method {min(absent)}.")
    contests = {tuple(dict.fromkeys(methods or [*listed, *owners.values()])): list(values)}
    if len(owners) == len(values) and not methods:
        by_method = grouped(owners, owners.__getitem__)
        contests = {(method,): names for method, names in by_method.items()}
    return [
        Candidate(runs, dict(zip(names, combination, strict=True)))
        for runs, names in contests.items()
        for combination in product(*(values[name] for name in names))
    ]


def listed_in(file: Path) -> list[Candidate]:
    """The candidates in a file. Each line has a method, and then any number of NAME=VALUE."""
    candidates = []
    for number, line in read_lines(file):
        try:
            words = shlex.split(line, comments=True)
        except ValueError as error:
            raise LogitbankError(f"{file}, line {number}: {error}.") from None
        if words:
            candidates.append(Candidate((words[0],), dict(map(assigned, words[1:]))))
    return candidates


def tried(
    project: ContinualProject, candidates: Sequence[Candidate], seeds: Sequence[int]
) -> Iterator[tuple[Candidate, list[float]]]:
    """Each candidate as it finishes, with each task's validation accuracy after the last step."""
    _require_validation_rows(project)
    document, trials = load_yaml(project.root / PARAMS), {}
    for candidate in candidates:
        for name in candidate.changes:
            _require_searchable(project, name)
        runs = {"methods": list(candidate.methods), "seeds": list(seeds or project.params.seeds)}
        trial = Trial.of(project, changed(document, {**candidate.changes, **runs}), WithoutTestRows)
        trials[trial] = candidate
    with project.workers() as workers:
        for trial, accuracies in workers.map(_validate, list(trials)):
            yield trials[trial], accuracies


def winners(results: Sequence[tuple[Candidate, float]]) -> list[Candidate]:
    """The best candidate of each contest. Of equals, the first that was given wins."""
    contests = grouped(results, lambda result: " ".join(result[0].methods))
    return [max(contest, key=itemgetter(1))[0] for contest in contests.values()]


def changes_of(chosen: Sequence[Candidate]) -> dict[str, Any]:
    """The winners' changes together. They must agree on any setting that the methods share."""
    changes = {name: value for winner in chosen for name, value in winner.changes.items()}
    for name in (name for name in changes if not name.startswith("options.")):
        if not all((name, changes[name]) in winner.changes.items() for winner in chosen):
            raise LogitbankError(
                f"The methods share {name}, and their best candidates differ in it. params.yaml is "
                "unchanged. Edit it yourself, or search that setting for all of them together."
            )
    return changes


def _require_searchable(project: ContinualProject, name: str) -> None:
    section, _, setting = name.partition(".")
    if section in FIXED or re.fullmatch(r"tasks(\.\d+(\.path)?)?", name):
        raise LogitbankError(f"{name} cannot be searched. Edit it in params.yaml.")
    tasks = project.params.tasks[project.params.frozen_steps :]
    if section == "train" and all(getattr(task, setting, None) for task in tasks):
        raise LogitbankError(
            f"Each task has its own {setting}, so {name} changes nothing. Search "
            f"tasks.N.{setting}, where N counts from 0."
        )


def _require_validation_rows(project: ContinualProject) -> None:
    steps = steps_of(project)[-1].foreseen.validated
    if lacking := [step.task.name for step in steps if not step.rows("val")]:
        raise LogitbankError(
            f"The mean must cover every task, and there are no validation rows in "
            f"{', '.join(lacking)}. Draw some with `logitbank split-task --validation 0.15`."
        )
    if not steps or steps_of(project)[-1].frozen:
        raise LogitbankError("Every step is frozen, so no setting can change anything.")


def _validate(trial: Trial) -> list[float]:
    with trial.run(skipped=[Evaluate.command]) as project:
        last = steps_of(project)[-1]
        students = [last.checkpoint(method.name, seed) for method, seed in project.runs]
        tasks = [(step.rows("val"), Features(step.features("val"))) for step in last.validated]
        return [fmean(scored(student, *task)["accuracy"] for student in students) for task in tasks]


def orders_of(tasks: int, count: int) -> list[tuple[int, ...]]:
    """The given order and its rotations, which put each task in each place, and then drawn ones."""
    if count > math.factorial(tasks):
        raise LogitbankError(f"{tasks} tasks have only {math.factorial(tasks)} orders.")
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
    with project.workers() as workers:
        found = dict(workers.map(_results, trials))
    settings = set_up(project)
    return [replace(found[trial], set_up=settings) for trial in trials]


def _results(trial: Trial) -> Results:
    with trial.run() as project:
        return gather_results(project)
