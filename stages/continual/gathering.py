"""Collecting every step's scores, weights and predictions."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import read_versioned
from logitbank.pipeline.data.splits import SplitRecord
from logitbank.pipeline.methods import Method
from logitbank.pipeline.report.results import PREDICTIONS, SUMMARY, TEACHER_TESTS, WEIGHTS, Results
from logitbank.stages.continual.overlap import split_records
from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.continual.step import FORMAT_VERSION, Step, steps_of


def gather_results(project: ContinualProject) -> Results:
    steps = steps_of(project)
    if unfinished := [step.number for step in steps if not step.evaluation_file.exists()]:
        raise LogitbankError(f"Step {unfinished[0]} has no results yet. Run `dvc repro`.")
    evaluations = {step: read_versioned(step.evaluation_file, FORMAT_VERSION) for step in steps}
    test_rows = {step.number: step.rows("test") for step in steps if "test" in step.splits}
    floors = {step.task.name: floor for step in steps if (floor := step.prepared.floor("test"))}
    scores: dict[str, list[dict[str, Any]]] = {"val": [], "test": []}
    weights, predictions, forward = [], [], []
    for method, seed in project.runs:
        for step in steps:
            run = {"method": method.name, "seed": seed, "step": step.number}
            weights.append({**run, **step.weights(method.name, seed)})
            forward += _of_run(evaluations[step]["forward"], method.name, seed)
            for record in _of_run(evaluations[step]["scores"], method.name, seed):
                task = steps[record["task"] - 1].task.name
                scores[record["split"]].append({**record, **run, "task": task})
                if record["split"] == "test" and (rows := test_rows.get(record["task"])):
                    guesses = record["predictions"], floors[task]["predictions"]
                    for n, (row, own, floor) in enumerate(zip(rows, *guesses, strict=True)):
                        said = task, row.image, row.question, row.truth_for(own), own
                        extras = n, row.group, row.image_key, floor == row.truth_for(floor)
                        predictions.append((*run.values(), *said, *extras))
    teachers = [own for step in steps for own in (*_teachers(step), *_transfer_teachers(step))]
    return Results(
        methods={method.name: method.keeps for method in project.methods},
        summary=pd.DataFrame(scores["test"], columns=SUMMARY),
        validation=pd.DataFrame(scores["val"], columns=SUMMARY),
        weights=pd.DataFrame(weights, columns=WEIGHTS),
        predictions=pd.DataFrame(
            predictions, columns=[*PREDICTIONS, "row", "group", "frame", "floor_is_right"]
        ),
        floors=pd.DataFrame(floors.values(), list(floors), ["accuracy", "macro_f1"]),
        forward=pd.DataFrame(forward, columns=["method", "seed", "before", "untrained"]),
        teacher=pd.DataFrame(teachers),
        teacher_tests=pd.DataFrame(list(_tests(teachers)), columns=TEACHER_TESTS),
        has_untested_teacher=project.uses_vlm and not project.params.teacher.tested,
        controls={m.name: list(m.controls) for m in project.methods if "controls" in vars(m)},
        rare_answers={
            step.task.name: notes
            for step in steps
            for notes in evaluations[step].get("notes", [])
            if notes["method"] in project.params.methods and "rare_answer_rows" in notes
        },
        answer_counts=steps[-1].answer_counts(),
        synthetic=project.params.demo,
        splits=split_records(project),
        groups_unknown=[
            step.task.name
            for step in steps
            if step.prepared.split_record().how == SplitRecord().how
        ],
    )


def _of_run(records: list[dict[str, Any]], method: str, seed: int) -> list[dict[str, Any]]:
    return [record for record in records if (record["method"], record["seed"]) == (method, seed)]


def _teachers(step: Step) -> list[dict[str, Any]]:
    if step.number == 1 or not step.project.uses_vlm:
        return []
    taught = [method for method, _ in step.project.runs if method.uses_vlm]
    about = {"role": "teacher", "split": _teacher_split(step)}
    return [about | own for own in _recorded(step, step.teacher_file, taught)]


def _transfer_teachers(step: Step) -> list[dict[str, Any]]:
    taught = [method for method, _ in step.project.runs if method.transfer_source == "teachers"]
    records = _recorded(step, step.transfer_file, taught) if taught else []
    return [{"role": "transfer teacher"} | own for own in records]


def _recorded(step: Step, file: Path, taught: list[type[Method]]) -> list[dict[str, Any]]:
    """Each teacher in the file, with the epochs that it served the `taught` runs."""
    project = step.project
    training = project.params.training_of(step.task)
    passes = sum(own.training(training, project.options[own.name]).epochs for own in taught)
    first = read_versioned(file, FORMAT_VERSION)
    others = first.pop("others", [])
    about = {"step": step.number, "task": step.task.name, "passes": passes}
    names = Counter(own["name"] for own in (first, *others))
    # One model may teach twice, with other settings.
    return [
        about | own | ({"name": f"{own['name']} ({n})"} if names[own["name"]] > 1 else {})
        for n, own in enumerate((first, *others), 1)
    ]


def _tests(teachers: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Each teacher's test scores, and after them those of a step's teachers together."""
    for own in teachers:
        if "test" in own:
            yield {name: own[name] for name in ("role", "name", "task")} | own["test"]
    for first in (own for own in teachers if "together" in own):
        kin = [
            own for own in teachers if (own["step"], own["role"]) == (first["step"], first["role"])
        ]
        costs = [own["test"]["seconds_a_row"] for own in kin]
        about = {"role": first["role"], "name": "all together", "task": first["task"]}
        yield about | first["together"] | {"seconds_a_row": None if None in costs else sum(costs)}


def _teacher_split(step: Step) -> str:
    """For a teacher.json that does not name the rows of its accuracy, the stores tell."""
    if step.validation_store.exists():
        return "val"
    return "train" if step.vlm_store.exists() else "unknown"
