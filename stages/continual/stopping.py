"""stopped.json: the scores of methods that need old rows, and so had to stop at a retirement."""

import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import read_versioned, write_versioned
from logitbank.pipeline.methods import Method
from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.continual.step import FORMAT_VERSION, Step, steps_of
from logitbank.stages.project.layout import PARAMS, STOPPED
from logitbank.stages.project.params import load_yaml, save_yaml

KEPT = ("scores", "forward")
Evaluation = dict[str, Any]


@dataclass(frozen=True)
class Stopped:
    keeps: str
    step: int  # the last that it has scores for


def needing_old_rows(project: ContinualProject) -> list[type[Method]]:
    methods = [method for method in project.methods if not method.exemplar_free]
    if len(methods) == len(project.methods):
        raise LogitbankError(
            f"The method {methods[0].name} needs the rows of old tasks, and so could not go on. "
            "Add an exemplar-free one to `methods` in params.yaml, and run `dvc repro` first."
        )
    return methods


def stop(project: ContinualProject, methods: list[type[Method]]) -> None:
    """Keep their scores, and take them and their buffers out of the project."""
    from logitbank.stages.project.dvc_cache import unfinished_stages

    if behind := unfinished_stages():
        raise LogitbankError(f"The stage {behind[0]} is not up to date. Run `dvc repro` first.")
    record = _read(project)
    evaluations = [read_versioned(s.evaluation_file, FORMAT_VERSION) for s in steps_of(project)]
    for method in methods:
        steps = [
            {part: [own for own in found[part] if own["method"] == method.name] for part in KEPT}
            | {"of": _rows_of(found)}
            for found in evaluations
        ]
        record[method.name] = {"keeps": method.keeps, "steps": steps}
    write_versioned(STOPPED, {"methods": record}, FORMAT_VERSION)
    document = load_yaml(PARAMS)
    for method in methods:
        document["methods"].remove(method.name)
    save_yaml(PARAMS, document)
    if _repro():
        raise LogitbankError("Nothing is retired yet. Run `dvc repro`, and then `retire` again.")


def add_stopped_scores(
    project: ContinualProject, evaluations: dict[Step, Evaluation]
) -> dict[str, Stopped]:
    """As far as the rows are still the same. Once a task is retired, the settings cannot change."""
    stopped = {}
    for name, record in _read(project).items() if project.params.frozen_steps else ():
        if name in project.params.methods:
            continue
        for (step, evaluation), kept in zip(evaluations.items(), record["steps"], strict=False):
            places = _rows_of(evaluation)
            if not places.items() <= kept["of"].items():
                break
            evaluation["scores"] += [own for own in kept["scores"] if _place(own) in places]
            evaluation["forward"] += kept["forward"]
            stopped[name] = Stopped(record["keeps"], step.number)
    return stopped


def _repro() -> int:
    return subprocess.run([sys.executable, "-m", "dvc", "repro"]).returncode


def _read(project: ContinualProject) -> dict[str, Any]:
    file = project.root / STOPPED
    return read_versioned(file, FORMAT_VERSION)["methods"] if file.exists() else {}


def _place(record: dict[str, Any]) -> str:
    return f"{record['task']} {record['split']}"


def _rows_of(evaluation: Evaluation) -> dict[str, str | None]:
    return {_place(own): own.get("of") for own in evaluation.get("floors", [])}
