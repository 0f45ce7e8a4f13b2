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
    """Every combination of NAME=A,B. A method's options are tried on that method alone."""
    values = dict(assigned(assignment, "[{}]") for assignment in assignments)
    named = [name.split(".")[1] for name in values if name.startswith("options.")]
    methods = tuple(dict.fromkeys(methods or (named if len(named) == len(values) else listed)))
    return [
        Candidate(methods, dict(zip(values, own, strict=True))) for own in product(*values.values())
    ]


def listed_in(file: Path) -> list[Candidate]:
    """Each line is a method, and then its NAME=VALUE."""
    lines = (shlex.split(line) for _, line in read_lines(file) if not line.startswith("#"))
    return [Candidate((method,), dict(map(assigned, rest))) for method, *rest in lines]


def tried(
    project: ContinualProject, candidates: Sequence[Candidate], seeds: Sequence[int]
) -> Iterator[tuple[Candidate, list[float]]]:
    """Each, as it finishes, with each task's validation accuracy after the last step."""
    _require_validation_rows(project)
    document, trials = load_yaml(project.root / PARAMS), {}
    for candidate in candidates:
        for name in candidate.changes:
            if name.split(".")[0] in FIXED or re.fullmatch(r"tasks(\.\d+(\.path)?)?", name):
                raise LogitbankError(f"{name} cannot be searched. Edit it in params.yaml.")
        runs = {"methods": list(candidate.methods), "seeds": list(seeds or project.params.seeds)}
        trial = Trial.of(project, changed(document, {**candidate.changes, **runs}), WithoutTestRows)
        trials[id(trial)] = trial, candidate
    with project.workers() as workers:
        for trial, accuracies in workers.map(_validate, [trial for trial, _ in trials.values()]):
            yield trials[id(trial)][1], accuracies


def choice(results: Sequence[tuple[Candidate, float]]) -> dict[str, Any]:
    """The changes of each contest's best. Of equals, the first that was given wins."""
    changes: dict[str, Any] = {}
    for methods in dict.fromkeys(candidate.methods for candidate, _ in results):
        best, _ = max((own for own in results if own[0].methods == methods), key=itemgetter(1))
        for name, value in best.changes.items():
            if changes.setdefault(name, value) != value:
                raise LogitbankError(
                    f"The methods' best candidates differ in {name}, which they share. params.yaml "
                    "is unchanged. Search that setting for all of them together."
                )
    return changes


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
