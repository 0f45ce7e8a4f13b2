"""stopped.json: the scores of methods that need old rows, and so had to stop at a retirement."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import read_versioned, write_versioned
from logitbank.cache.keys import digest
from logitbank.pipeline.methods import Method
from logitbank.stages.continual.migration import changed_from_old_defaults
from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.continual.runs import kept_bytes
from logitbank.stages.continual.step import FORMAT_VERSION, Step, steps_of
from logitbank.stages.project.layout import PARAMS, STOPPED
from logitbank.stages.project.params import changed, load_yaml, save_yaml

SECTIONS = ("features", "student", "distill")
KEPT = ("scores", "forward")
Evaluation = dict[str, Any]


@dataclass(frozen=True)
class Stopped:
    keeps: str
    step: int  # the last that it has scores for
    kept_bytes: int | None  # after that step, where they were recorded


def needing_old_rows(project: ContinualProject) -> list[type[Method]]:
    """The methods that a retirement must stop. It raises if they cannot be stopped now."""
    from logitbank.stages.project.dvc import unfinished_stages

    methods = [method for method in project.methods if not method.exemplar_free]
    if len(methods) == len(project.methods):
        raise LogitbankError(
            f"The method {methods[0].name} needs the rows of old tasks, and so could not go on. "
            "Add an exemplar-free one to `methods` in params.yaml, and run `dvc repro` first."
        )
    if methods and (behind := unfinished_stages()):
        raise LogitbankError(f"The stage {behind[0]} is not up to date. Run `dvc repro` first.")
    return methods


@contextmanager
def methods_taken_out(project: ContinualProject, methods: list[type[Method]]) -> Iterator[None]:
    """Take methods and their buffers out, keeping their scores. A failure puts them back."""
    earlier, document = _read(project), load_yaml(PARAMS)
    going_on = [method.name for method in project.methods if method not in methods]
    record = {
        method.name: {"keeps": method.keeps, "steps": _scores(project, method)}
        for method in methods
    }
    try:
        write_versioned(STOPPED, {"methods": earlier | record}, FORMAT_VERSION)
        save_yaml(PARAMS, changed(document, {"methods": going_on}))
        if _repro(project):
            raise LogitbankError("`dvc repro` failed, and nothing is retired.")
        yield
    except BaseException:
        save_yaml(PARAMS, document)
        if earlier:
            write_versioned(STOPPED, {"methods": earlier}, FORMAT_VERSION)
        else:
            STOPPED.unlink(missing_ok=True)
        print(f"{PARAMS} is as it was. Run `dvc repro`, which takes the students from the bank.")
        raise


def add_stopped_scores(
    project: ContinualProject, evaluations: dict[Step, Evaluation]
) -> dict[str, Stopped]:
    """Add stopped methods' scores to the evaluations, while rows and settings are unchanged."""
    stopped = {}
    for name, record in _read(project).items() if project.params.frozen_steps else ():
        if name in project.params.methods:
            continue
        for (step, evaluation), kept in zip(evaluations.items(), record["steps"], strict=False):
            places = _rows_of(evaluation)
            if kept["settings"] != _settings_of(step) or not places.items() <= kept["of"].items():
                break
            evaluation["scores"] += [score for score in kept["scores"] if place_of(score) in places]
            evaluation["forward"] += kept["forward"]
            stopped[name] = Stopped(record["keeps"], step.number, kept.get("bytes"))
    return stopped


def _scores(project: ContinualProject, method: type[Method]) -> list[dict[str, Any]]:
    steps = []
    for step in steps_of(project):
        found = read_versioned(step.evaluation_file, FORMAT_VERSION)
        kept = {part: [r for r in found[part] if r["method"] == method.name] for part in KEPT}
        about = {"of": _rows_of(found), "settings": _settings_of(step)}
        steps.append(kept | about | {"bytes": kept_bytes(step, method)})
    return steps


def _settings_of(step: Step) -> str:
    """A digest of the settings that scores depend on. Defaults are left out, as new ones come."""
    params = step.project.params
    shared = {name: changed_from_old_defaults(name, getattr(params, name)) for name in SECTIONS}
    return digest([{"seeds": params.seeds, **shared}, params.training_of(step.task).recipe])


def _repro(project: ContinualProject) -> int:
    bank = {"LOGITBANK_BANK": str(project.bank.root)} if project.given_bank else {}
    return subprocess.run([sys.executable, "-m", "dvc", "repro"], env=os.environ | bank).returncode


def _read(project: ContinualProject) -> dict[str, Any]:
    file = project.root / STOPPED
    return read_versioned(file, FORMAT_VERSION)["methods"] if file.exists() else {}


def place_of(record: dict[str, Any]) -> str:
    """Which held-out rows a record of an evaluation is about."""
    return f"{record['task']} {record['split']}"


def _rows_of(evaluation: Evaluation) -> dict[str, str | None]:
    return {place_of(floor): floor.get("of") for floor in evaluation.get("floors", [])}
