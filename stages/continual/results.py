"""Collecting every step's scores, weights, predictions and costs, and the settings behind them."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path, PurePath
from statistics import fmean
from typing import Any

import pandas as pd

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.files import read_sealed, read_versioned, write_sealed
from logitbank.cache.keys import digest
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.scores import marked
from logitbank.pipeline.data.splits.overlap import SplitRecord
from logitbank.pipeline.methods import Method
from logitbank.pipeline.report.results import (
    BESIDE_PREDICTIONS,
    EPOCHS,
    MEASURES,
    PREDICTIONS,
    TEACHER_TESTS,
    VALIDATION,
    WEIGHTS,
    Results,
)
from logitbank.pipeline.scoring.features import Encoders
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.training.frozen_teachers import seconds_spent
from logitbank.stages.continual.overlap import split_records
from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.continual.retire.stopped_methods import add_stopped_scores, place_of
from logitbank.stages.continual.step import FORMAT_VERSION, Step, steps_of
from logitbank.stages.project.pins import pinned

TIMED_ROWS, ROUNDS, MEMO_VERSION = 256, 3, 1
Tested = Sequence[tuple[Sequence[Row], Features]]
MODEL_SETTINGS = {"model", "encoder", "text_encoder", "teacher"}


def student_costs(project: ContinualProject, methods: list[str]) -> dict[str, float]:
    """Seconds a test row, as the mean over the tasks. A student that cannot be timed is absent."""
    steps, bank, costs = steps_of(project), project.bank, {}
    tested = {step: rows for step in steps if "test" in step.splits and (rows := step.rows("test"))}
    for method in methods if tested else ():
        # As in a clone that has pulled only the results.
        with suppress(LogitbankError):
            student = steps[-1].checkpoint(method, project.params.seeds[0])
            encoding = [_encoders_seconds(student, rows, bank) for rows in tested.values()]
            if all(encoding):
                tasks = [(rows, Features(step.features("test"))) for step, rows in tested.items()]
                costs[method] = fmean(encoding) + _network_seconds(student, tasks, bank)
    return costs


def _encoders_seconds(student: Checkpoint, rows: Sequence[Row], bank: Bank) -> float:
    """For one row, or 0 if the bank has no record of it."""
    encoders = Encoders.saved_with(student, bank)
    spent = seconds_spent(encoders.passes(rows), bank) if encoders.images else None
    return (spent or 0) / len(rows)


def _network_seconds(student: Checkpoint, tasks: Tested, bank: Bank) -> float:
    """For one row. The bank remembers it, so that a report which is written again is the same."""
    memo = bank.memo(student.folder, "seconds")
    timed = digest([student.recipe, [[row.key for row in rows] for rows, _ in tasks]])
    with suppress(LogitbankError):
        if (known := read_sealed(memo, MEMO_VERSION))["of"] == timed:
            return float(known["seconds"])
    measured = _measure(student, tasks)
    if bank.writable:
        write_sealed(memo, {"of": timed, "seconds": measured}, MEMO_VERSION)
    return measured


def _measure(checkpoint: Checkpoint, tasks: Tested) -> float:
    """The quickest of a few rounds, because the first also imports code and prepares kernels."""
    from logitbank.pipeline.runtime.device import seconds
    from logitbank.pipeline.students.factory import load_student, logits_of, speed_up

    student, times = speed_up(load_student(checkpoint)), []
    for rows, features in tasks:
        some = rows[:TIMED_ROWS]
        answer = partial(logits_of, student, some, features)
        times.append(min(seconds(answer) for _ in range(ROUNDS)) / len(some))
    return fmean(times)


def set_up(project: ContinualProject) -> dict[str, str]:
    """By section of params.yaml. A teacher that no method uses is left out."""
    params = project.params
    unused = {"teacher": not project.uses_vlm, "transfer": not project.transfer_sources}
    left_out = {"compute", "options", "tasks", *(name for name, skip in unused.items() if skip)}
    sections = params.model_dump(exclude=left_out)
    if project.transfer_sources:
        sections["transfer"] = params.transfer_settings.model_dump()
    for step, task in enumerate(params.tasks, 1):
        sections[f"task {step}"] = task.model_dump(exclude={"path"}, exclude_none=True)
    sections |= {f"options.{name}": project.options[name].model_dump() for name in params.methods}
    return {name: _in_words(project, name, value) for name, value in sections.items()}


def _in_words(project: ContinualProject, name: str, value: Any) -> str:
    def nested(name: str, value: Any) -> str:
        text = _in_words(project, name, value)
        return f"({text})" if isinstance(value, dict) else text

    if isinstance(value, dict):
        return "; ".join(
            f"{own}: {nested(own, v)}" for own, v in value.items() if v not in ([], {})
        )
    if isinstance(value, list | tuple):
        return ", ".join(nested(name, item) for item in value)
    if isinstance(value, str) and name in MODEL_SETTINGS:
        is_local = PurePath(value).is_absolute() or value.startswith(("..", "~"))
        return PurePath(value).name if is_local else pinned(value, project.root)
    return value if isinstance(value, str) else json.dumps(value)


def gather_results(project: ContinualProject) -> Results:
    steps = steps_of(project)
    if unfinished := [step.number for step in steps if not step.evaluation_file.exists()]:
        raise LogitbankError(f"Step {unfinished[0]} has no results yet. Run `dvc repro`.")
    evaluations = {step: _evaluation_of(step) for step in steps}
    stopped = add_stopped_scores(project, evaluations)
    for step, evaluation in evaluations.items():
        if step.frozen:
            _mark_again(evaluation, steps)
    keeps = {method.name: method.keeps for method in project.methods}
    keeps |= {name: own.keeps for name, own in stopped.items() if own.step == len(steps)}
    test_rows = {step.number: step.rows("test") for step in steps if "test" in step.splits}
    measures, weights, forward, epochs = (list[dict[str, Any]]() for _ in range(4))
    predictions: list[tuple[Any, ...]] = []
    for name, seed in product([*project.params.methods, *stopped], project.params.seeds):
        for step, evaluation in evaluations.items():
            run = {"method": name, "seed": seed, "step": step.number}
            if name not in stopped:
                weights.append({**run, **step.weights(name, seed)})
            forward += _of_run(evaluation["forward"], name, seed)
            for student in _of_run(evaluation.get("students", []), name, seed):
                epochs += (run | line for line in _epochs(student))
            for record in _of_run(evaluation["scores"], name, seed):
                task = {"task": steps[record["task"] - 1].task.name}
                measures += _measures(record, run | task)
                if record["split"] == "test" and (rows := test_rows.get(record["task"])):
                    floor = next(f for f in evaluation["floors"] if place_of(f) == place_of(record))
                    predictions += (
                        (*(run | task).values(), *p) for p in _said(record, floor, rows)
                    )
    floors = [
        line
        for step, evaluation in evaluations.items()
        for own in evaluation["floors"]
        for line in _measures(own, {"step": step.number, "task": steps[own["task"] - 1].task.name})
    ]
    teachers = [own for step in steps for own in (*_teachers(step), *_transfer_teachers(step))]
    return Results(
        methods=keeps,
        stopped={name: own.step for name, own in stopped.items()},
        measures=pd.DataFrame(measures, columns=MEASURES),
        floor_measures=pd.DataFrame(floors, columns=MEASURES[2:]),
        weights=pd.DataFrame(weights, columns=WEIGHTS),
        predictions=pd.DataFrame(predictions, columns=[*PREDICTIONS, *BESIDE_PREDICTIONS]),
        forward=pd.DataFrame(forward, columns=["method", "seed", "before", "blind"]),
        epochs=pd.DataFrame(epochs, columns=EPOCHS),
        sizes={step.task.name: step.prepared.sizes() for step in steps},
        devices=sorted(
            {own.get("device") for e in evaluations.values() for own in e.get("students", [])}
            - {None}
        ),
        teacher=pd.DataFrame(teachers),
        teacher_tests=pd.DataFrame(list(_tests(teachers)), columns=TEACHER_TESTS),
        has_untested_teacher=project.uses_vlm and not project.params.teacher.tested,
        keeps_best_epoch=project.params.train.keep == "best",
        controls=project.controls,
        unmatched_controls=project.unmatched_controls,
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


def _evaluation_of(step: Step) -> dict[str, Any]:
    """A step that release 0.1.0 froze has only each task's own floor."""
    evaluation = read_versioned(step.evaluation_file, FORMAT_VERSION)
    if "floors" not in evaluation:
        evaluation["floors"] = [
            {"task": task, "split": split, **(step.so_far[task - 1].prepared.floor(split) or {})}
            for task, split in dict.fromkeys((r["task"], r["split"]) for r in evaluation["scores"])
        ]
    return evaluation


def _mark_again(evaluation: dict[str, Any], steps: Sequence[Step]) -> None:
    """Mark a frozen step's predictions as later steps' are marked, where the rows are left."""
    for record in (*evaluation["scores"], *evaluation["floors"]):
        task = steps[record["task"] - 1]
        if record["split"] in task.splits:
            now = marked(task.rows(record["split"]), record["predictions"])
            record.update({name: now[name] for name in now.keys() & record.keys()})


def _measures(record: dict[str, Any], where: dict[str, Any]) -> list[dict[str, Any]]:
    """A line for all of its rows, and one for each type."""
    whole = {"type": "", "rows": len(record["predictions"]), **record, **where}
    return [whole, *(whole | own | {"type": k} for k, own in record.get("by_type", {}).items())]


def _said(
    record: dict[str, Any], floor: dict[str, Any], rows: Sequence[Row]
) -> Iterator[tuple[Any, ...]]:
    unknown = [None] * len(rows)
    chances = (record.get(name, unknown) for name in ("probabilities", "answer_probabilities"))
    lines = zip(rows, record["predictions"], floor["predictions"], *chances, strict=True)
    for n, (row, own, guess, chance, of_answer) in enumerate(lines):
        said = row.image, row.question, row.truth_for(own), own
        beside = n, row.group, row.image_key, guess == row.truth_for(guess)
        yield *said, row.id or str(n + 1), row.type, chance, of_answer, *beside


def _epochs(student: dict[str, Any]) -> Iterator[dict[str, Any]]:
    curves = student.get("curves") or {}
    series = {VALIDATION: curves.get("validation", []), "loss": student.get("losses") or []}
    if len(terms := curves.get("terms", {})) > 1:
        series |= {f"loss: {name}": values for name, values in terms.items()}
    for name, values in series.items():
        yield from ({"epoch": n, "series": name, "value": v} for n, v in enumerate(values, 1))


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
