"""`search`: trying settings on validation rows. The trials are given no test row."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.pipeline.data.rows import grouped
from logitbank.pipeline.data.text import read_lines
from logitbank.stages.continual.evaluate import Evaluate, scored
from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.continual.step import steps_of
from logitbank.stages.continual.trials import Trial, WithoutTestRows
from logitbank.stages.project.layout import PARAMS
from logitbank.stages.project.params import assigned, changed, load_yaml

# A change to these would not be compared on the same rows, or would be undone by the search.
FIXED = ("methods", "seeds", "demo", "compute")


@dataclass(frozen=True)
class Candidate:
    """Those with the same methods compete, by the methods' mean."""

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
        contests = {(own,): names for own, names in grouped(owners, owners.__getitem__).items()}
    return [
        Candidate(runs, dict(zip(names, own, strict=True)))
        for runs, names in contests.items()
        for own in product(*(values[name] for name in names))
    ]


def listed_in(file: Path) -> list[Candidate]:
    """Each line is a method, and then its NAME=VALUE."""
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
    """Each, as it finishes, with each task's validation accuracy after the last step."""
    _require_validation_rows(project)
    document, trials = load_yaml(project.root / PARAMS), {}
    for candidate in candidates:
        for name in candidate.changes:
            _require_searchable(project, name)
        runs = {"methods": list(candidate.methods), "seeds": list(seeds or project.params.seeds)}
        trial = Trial.of(project, changed(document, {**candidate.changes, **runs}), WithoutTestRows)
        trials[id(trial)] = trial, candidate
    with project.workers() as workers:
        for trial, accuracies in workers.map(_validate, [trial for trial, _ in trials.values()]):
            yield trials[id(trial)][1], accuracies


def winners(results: Sequence[tuple[Candidate, float]]) -> list[Candidate]:
    """Of each contest. Of equals, the first that was given wins."""
    contests = grouped(results, lambda result: " ".join(result[0].methods))
    return [max(own, key=itemgetter(1))[0] for own in contests.values()]


def changes_of(chosen: Sequence[Candidate]) -> dict[str, Any]:
    """A setting that all methods share is changed only if each of them won with it."""
    changes = {name: value for own in chosen for name, value in own.changes.items()}
    for name in (name for name in changes if not name.startswith("options.")):
        if not all((name, changes[name]) in own.changes.items() for own in chosen):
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
        return [fmean(scored(own, *task)["accuracy"] for own in students) for task in tasks]
