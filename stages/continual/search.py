"""`search`: trying candidate settings on validation rows, and finding each method's best."""

import json
import logging
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import product
from operator import attrgetter, getitem
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.files import write_bytes
from logitbank.pipeline.data.rows import Row, grouped, in_split
from logitbank.pipeline.data.task import Task
from logitbank.pipeline.data.text import read_lines
from logitbank.pipeline.report.search_log import TRIALS, read_trials
from logitbank.pipeline.report.table import csv_text
from logitbank.pipeline.settings import DistillSettings, checked
from logitbank.stages.continual.params import TaskParams
from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.continual.stages.evaluate import Evaluate, loaded, scored
from logitbank.stages.continual.step import Step, steps_of
from logitbank.stages.continual.trials import Trial
from logitbank.stages.project.layout import PARAMS, SEARCH_LOG
from logitbank.stages.project.params import assigned, changed, load_yaml

# A change to these would not be compared on the same rows, or would be undone by the search.
FIXED = ("methods", "seeds", "demo", "compute")
log = logging.getLogger(__name__)


class WithoutTestRows(ContinualProject):
    """The project as `search` runs it, so that test rows can choose nothing."""

    def withheld(self, task: TaskParams) -> list[Row]:
        return in_split(super().scanned(task).rows, "test")

    def scanned(self, task: TaskParams) -> Task:
        whole = super().scanned(task)
        return replace(whole, rows=[row for row in whole.rows if row.split != "test"])


@dataclass(frozen=True, eq=False)
class Candidate:
    """Changes to params.yaml, and the methods whose mean accuracy judges them.

    The candidates that have the same methods make one contest.
    """

    methods: tuple[str, ...]
    changes: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, method: str, changes: Mapping[str, Any]) -> "Candidate":
        """A candidate for one method, in which a setting of `distill` is for that method alone."""
        names = [f"options.{method}.{n}" if n.startswith("distill.") else n for n in changes]
        return cls((method,), dict(zip(names, changes.values(), strict=True)))

    @property
    def contest(self) -> str:
        return ", ".join(self.methods)


@dataclass(frozen=True)
class Outcome:
    """A candidate's validation accuracy on each task, as a mean over its methods and seeds."""

    candidate: Candidate
    settings: str  # the values that it had of all that its contest varies
    at_end: list[float]  # after the last step
    when_learnt: list[float]  # straight after the task's own step

    @property
    def final(self) -> float:
        return fmean(self.at_end)

    def __str__(self) -> str:
        by_task = " ".join(f"{accuracy:.3f}" for accuracy in self.at_end)
        scores = f"{self.final:.3f} ({by_task}), {fmean(self.when_learnt):.3f} when learnt"
        return f"{scores}, {self.candidate.contest}: {self.settings}"


def usual_candidates(project: ContinualProject, methods: Sequence[str]) -> list[Candidate]:
    """For each method, its settings as they are, and then the candidates that it comes with."""
    candidates = []
    for method in _with_methods(project, methods or _searched(project)).methods:
        for options in [dict[str, Any](), *method.candidates]:
            changes = {
                f"options.{method.name}.{n}": v for n, v in options.items() if n != "distill"
            }
            changes |= {f"distill.{n}": v for n, v in options.get("distill", {}).items()}
            candidates.append(Candidate.of(method.name, changes))
    return candidates


def grid(
    project: ContinualProject, assignments: Sequence[str], methods: Sequence[str]
) -> list[Candidate]:
    """Every combination of NAME=A,B, for the methods that it affects.

    Each method has its own contest, unless there is a setting that the methods must share.
    """
    values = dict(assigned(assignment, "[{}]") for assignment in assignments)
    owners = {name: name.split(".")[1] for name in values if name.startswith("options.")}
    if methods and (absent := set(owners.values()) - set(methods)):
        raise LogitbankError(f"The options of {min(absent)} need --method {min(absent)}.")
    is_shared = not all(name.startswith(("options.", "distill.")) for name in values)
    listed = methods or (project.params.methods if is_shared else _searched(project))

    def affects(name: str, method: str) -> bool:
        if name in owners:
            return owners[name] == method
        is_unused = name.split(".")[0] in _with_methods(project, [method]).unused_sections()
        return (bool(methods) or not is_unused) and _heeds(project, method, name, values[name])

    def combinations(names: Sequence[str]) -> Iterator[dict[str, Any]]:
        for combination in product(*(values[name] for name in names)):
            yield dict(zip(names, combination, strict=True))

    affected = {
        method: names
        for method in dict.fromkeys([*listed, *owners.values()])
        if (names := [name for name in values if affects(name, method)])
    }
    if idle := values.keys() - {name for names in affected.values() for name in names}:
        raise LogitbankError(f"{min(idle)} changes none of the methods {', '.join(listed)}.")

    def places(name: str) -> list[str]:
        """Where to set it. A method's own `distill` would overrule the project's."""
        if not name.startswith("distill."):
            return [name]
        readers = [method for method, names in affected.items() if name in names]
        return [f"options.{m}.{name}" for m in readers if not _inherits(project, m, name, readers)]

    if is_shared:
        return [
            Candidate(tuple(affected), {p: v for n, v in changes.items() for p in places(n)})
            for changes in combinations(list(values))
        ]
    return [
        Candidate.of(method, changes)
        for method, names in affected.items()
        for changes in combinations(names)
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
            candidates.append(Candidate.of(words[0], dict(map(assigned, words[1:]))))
    return candidates


def tried(
    project: ContinualProject, candidates: Sequence[Candidate], seeds: Sequence[int]
) -> Iterator[Outcome]:
    """Each candidate's outcome, as it finishes.

    A method that takes another's options waits for that one's winner, so that each is tried with
    the settings that it will end up with.
    """
    _require_validation_rows(project)
    read_trials(project.root / SEARCH_LOG)  # so that a damaged log is refused before any run
    for name in (name for candidate in candidates for name in candidate.changes):
        _require_searchable(project, name)
    document, waiting = load_yaml(project.root / PARAMS), list(candidates)
    _trials(project, document, candidates, seeds)  # and so is a mistake in any candidate
    log.info(
        "A trial's line has its mean validation accuracy after the last step, each task's in "
        "brackets, and then the mean straight after each task was learnt."
    )
    with project.workers() as workers:
        while waiting:
            undecided = {method for candidate in waiting for method in candidate.methods}
            ready = [c for c in waiting if undecided.isdisjoint(_followed(project, c))] or waiting
            trials, outcomes = _trials(project, document, ready, seeds), []
            for trial, scores in workers.map(_validate, list(trials)):
                outcomes.append(Outcome(*trials[trial], *scores))
                yield outcomes[-1]
            for best in winners(ready, outcomes):
                won = best.candidate.changes.items()
                document = changed(document, {n: v for n, v in won if n.startswith("options.")})
            waiting = [candidate for candidate in waiting if candidate not in ready]


def winners(candidates: Sequence[Candidate], outcomes: Sequence[Outcome]) -> list[Outcome]:
    """The best outcome of each contest. Of equals, the first that was given wins."""
    contests = grouped(_in_order(candidates, outcomes), attrgetter("candidate.contest"))
    return [max(contest, key=attrgetter("final")) for contest in contests.values()]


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


def record(
    candidates: Sequence[Candidate], outcomes: Sequence[Outcome], seeds: Sequence[int]
) -> None:
    """Add a search to the log of all searches, which shows how much each method was tuned."""
    earlier, best = read_trials(SEARCH_LOG), winners(candidates, outcomes)
    number, seeded = max(earlier.search, default=0) + 1, " ".join(map(str, seeds))
    lines = [*earlier.itertuples(index=False, name=None)]
    for outcome in _in_order(candidates, outcomes):
        scores = round(outcome.final, 4), round(fmean(outcome.when_learnt), 4)
        about = outcome.candidate.contest, number, outcome.settings, seeded
        lines.append((*about, *scores, outcome in best))
    write_bytes(SEARCH_LOG, csv_text(pd.DataFrame(lines, columns=list(TRIALS))).encode())


def _in_order(candidates: Sequence[Candidate], outcomes: Sequence[Outcome]) -> list[Outcome]:
    return sorted(outcomes, key=lambda outcome: candidates.index(outcome.candidate))


def _with_methods(project: ContinualProject, methods: Sequence[str]) -> ContinualProject:
    listed = project.params.model_copy(update={"methods": list(dict.fromkeys(methods))})
    limited = project.with_params(listed)
    limited.require_known_names()
    return limited


def _searched(project: ContinualProject) -> list[str]:
    """The listed methods. A control follows its method, unless it has candidates of its own."""
    return [
        method.name
        for method in project.methods
        if project.taught_method(method) is method or "candidates" in vars(method)
    ]


def _heeds(project: ContinualProject, method: str, name: str, values: Sequence[Any]) -> bool:
    """Whether the method tells these values apart. It may overrule a setting, as `lwf` does α."""
    alone, (section, _, setting) = _with_methods(project, [method]), name.partition(".")
    if section != "distill":
        return True
    given = {
        checked(DistillSettings, {setting: value}, section, source="search") for value in values
    }
    return len(set(map(alone.methods[0].distillation, given))) == len(given)


def _inherits(project: ContinualProject, method: str, name: str, others: Sequence[str]) -> bool:
    """Whether the method is a control that takes this setting of `distill` from one of `others`."""
    taught = project.taught_method(_with_methods(project, [method]).methods[0]).name
    own = project.params.options.get(method, {}).get("distill", {})
    return taught != method and taught in others and name.removeprefix("distill.") not in own


def _followed(project: ContinualProject, candidate: Candidate) -> set[str]:
    """The other methods whose options the candidate's methods take."""
    methods = _with_methods(project, candidate.methods).methods
    sources = {name for method in methods for name in project.option_sources(method)}
    return sources - set(candidate.methods)


def _trials(
    project: ContinualProject, document: Any, candidates: Sequence[Candidate], seeds: Sequence[int]
) -> dict[Trial, tuple[Candidate, str]]:
    """A trial for each candidate, with its settings in words. A repeat of another is left out."""
    trials: dict[Trial, tuple[Candidate, str]] = {}
    for contest in grouped(candidates, attrgetter("contest")).values():
        varied = dict.fromkeys(name for candidate in contest for name in candidate.changes)
        runs, seen = {"methods": list(contest[0].methods), "seeds": list(seeds)}, set()
        for candidate in contest:
            trial = Trial.of(
                project, changed(document, {**candidate.changes, **runs}), WithoutTestRows
            )
            settings = _in_words(trial.project(), candidate, list(varied))
            if settings not in seen:
                trials[trial] = candidate, settings
            seen.add(settings)
    return trials


def _in_words(tried: ContinualProject, candidate: Candidate, names: Sequence[str]) -> str:
    """NAME=VALUE for each of these settings, as the trial has them."""
    document = tried.params.model_dump(mode="json")
    document["options"] = {name: tried.settings_of(name) for name in tried.options}
    words = []
    for name in names:
        value = candidate.changes.get(name)
        with suppress(LookupError, TypeError):
            parts: list[Any] = [int(part) if part.isdigit() else part for part in name.split(".")]
            value = reduce(getitem, parts, document)
        short = name.removeprefix(f"options.{candidate.contest}.")
        words.append(f"{short}={json.dumps(value, ensure_ascii=False)}")
    return " ".join(words)


def _require_searchable(project: ContinualProject, name: str) -> None:
    section, _, setting = name.partition(".")
    if section in FIXED or re.fullmatch(r"tasks(\.\d+(\.path)?)?", name):
        raise LogitbankError(f"{name} cannot be searched. Edit it in params.yaml.")
    if name == "distill":
        raise LogitbankError("Search the settings of distill by name, as in distill.alpha=0.2,0.8.")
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


def _validate(trial: Trial) -> tuple[list[float], list[float]]:
    """Each task's validation accuracy after the last step, and after its own."""
    with trial.run(skipped=[Evaluate.command]) as project:

        def accuracy(task: Step, after: Step) -> float:
            rows = task.rows("val"), Features(task.features("val"))
            students = (after.checkpoint(method.name, seed) for method, seed in project.runs)
            return fmean(scored(loaded(one), one.scope, *rows)["accuracy"] for one in students)

        last = steps_of(project)[-1]
        tasks = last.validated
        return [accuracy(task, last) for task in tasks], [accuracy(task, task) for task in tasks]
