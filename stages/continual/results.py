"""Collecting every step's scores, weights, predictions and costs for the report."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from functools import partial, reduce
from itertools import product
from operator import attrgetter, or_
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import pandas as pd
from pydantic import TypeAdapter

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.files import read_sealed, read_versioned, write_sealed
from logitbank.cache.keys import digest
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.scores import Floor, marked
from logitbank.pipeline.data.splits.overlap import SplitRecord
from logitbank.pipeline.methods import Method
from logitbank.pipeline.report.results import (
    BESIDE_PREDICTIONS,
    BOXES,
    EPOCHS,
    EVERY_SCORE,
    FLOOR,
    LABELS,
    MEASURES,
    PREDICTIONS,
    VALIDATION,
    WEIGHTS,
    RareAnswers,
    Results,
    Run,
    SplitSize,
    TeacherRecord,
)
from logitbank.pipeline.scoring.features import Encoders
from logitbank.pipeline.step.teachers import seconds_spent
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.stages.continual.overlap import split_records
from logitbank.stages.continual.project import ContinualProject
from logitbank.stages.continual.retire.stopped_methods import add_stopped_scores
from logitbank.stages.continual.runs import kept_bytes
from logitbank.stages.continual.step import FORMAT_VERSION, Step, steps_of
from logitbank.stages.project.layout import WORK

TIMED_ROWS, ROUNDS, MEMO_VERSION = 256, 3, 1
Tested = Sequence[tuple[Sequence[Row], Features]]
Line = tuple[object, ...]  # of a data frame
OfRun = TypeVar("OfRun", bound="RunRecord")


@dataclass(frozen=True, kw_only=True)
class Measures:
    """The scores of some rows. A step that release 0.1.0 froze has only the first two."""

    accuracy: float
    macro_f1: float
    balanced_accuracy: float = math.nan
    token_f1: float = math.nan


@dataclass(frozen=True, kw_only=True)
class TypeMeasures(Measures):
    rows: int


@dataclass(frozen=True, kw_only=True)
class SplitScores(Measures):
    """How the floor, or a student, did on one split of one task."""

    task: int
    split: str
    predictions: list[str]
    by_type: dict[str, TypeMeasures] = field(default_factory=dict)
    mean_ap: float | None = None  # where the rows have labels


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    method: str
    seed: int


@dataclass(frozen=True, kw_only=True)
class StudentScores(RunRecord, SplitScores):
    probabilities: list[float] | None = None
    answer_probabilities: list[float] | None = None
    abstained: list[bool] | None = None
    yes_probabilities: list[float | None] | None = None  # of the rows that are labels
    miou: float | None = None  # of the box that it looks at, where the rows have boxes


@dataclass(frozen=True, kw_only=True)
class ForwardScores(RunRecord):
    """The accuracy on a task before it is learnt, and that of a guess from the question alone."""

    before: float
    blind: float = math.nan


@dataclass(frozen=True)
class Curves:
    validation: list[float | None] = field(default_factory=list)
    terms: dict[str, list[float | None]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Training(RunRecord):
    device: str | None = None
    losses: list[float | None] | None = None
    curves: Curves | None = None


@dataclass(frozen=True)
class Evaluation:
    """One step's evaluation.json."""

    scores: list[StudentScores]
    floors: list[SplitScores]
    forward: list[ForwardScores]
    rare_answers: list[RareAnswers]
    students: list[Training] = field(default_factory=list)


def gather_results(project: ContinualProject) -> Results:
    steps = steps_of(project)
    if unfinished := [step.number for step in steps if not step.evaluation_file.exists()]:
        raise LogitbankError(f"Step {unfinished[0]} has no results yet. Run `dvc repro`.")
    saved = {step: _read_evaluation(step) for step in steps}
    stopped = add_stopped_scores(project, saved)
    evaluations = {step: _parsed(step, evaluation) for step, evaluation in saved.items()}
    keeps = {method.name: method.keeps for method in project.methods}
    keeps |= {name: method.keeps for name, method in stopped.items() if method.step == len(steps)}
    sizes = {method.name: kept_bytes(steps[-1], method) for method in project.methods}
    sizes |= {name: method.kept_bytes for name, method in stopped.items()}
    task_names = {step.number: step.task.name for step in steps}
    test_rows = {step.number: step.rows("test") for step in steps if "test" in step.splits}
    measures, predictions, epochs, forward, boxes, labels = (list[Line]() for _ in range(6))
    weights = []
    for name, seed in product([*project.params.methods, *stopped], project.params.seeds):
        for step, evaluation in evaluations.items():
            run = {"method": name, "seed": seed, "step": step.number}
            if name not in stopped:
                weights.append({**run, **step.weights(name, seed)})
            forward += map(astuple, _of_run(evaluation.forward, name, seed))
            for training in _of_run(evaluation.students, name, seed):
                epochs += ((*run.values(), *line) for line in _epoch_lines(training))
            for scores in _of_run(evaluation.scores, name, seed):
                where = *run.values(), task_names[scores.task]
                measures += (where + line for line in _measure_lines(scores))
                boxes += [] if scores.miou is None else [(*where, scores.miou)]
                labels += [(*where, scores.split, scores.mean_ap)] if scores.mean_ap else []
                if scores.split == "test" and (rows := test_rows.get(scores.task)):
                    lines = _prediction_lines(scores, evaluation.floors, rows)
                    predictions += (where + line for line in lines)
    floors = [
        (step.number, task_names[floor.task], *line)
        for step, evaluation in evaluations.items()
        for floor in evaluation.floors
        for line in _measure_lines(floor)
    ]
    labels += [
        (FLOOR, 0, step.number, task_names[floor.task], floor.split, floor.mean_ap)
        for step, evaluation in evaluations.items()
        for floor in evaluation.floors
        if floor.mean_ap
    ]
    asked = Floor.pooled(steps[number - 1].prepared.floor_with(["test"]) for number in test_rows)
    devices = {training.device for found in evaluations.values() for training in found.students}
    return Results(
        methods=keeps,
        display_names=project.params.display_names,
        keeping_rows={*stopped, *(m.name for m in project.methods if not m.exemplar_free)},
        kept_bytes={name: size for name, size in sizes.items() if size is not None},
        stopped={name: method.step for name, method in stopped.items()},
        measures=pd.DataFrame(measures, columns=MEASURES),
        floor_measures=pd.DataFrame(floors, columns=MEASURES[2:]),
        weights=pd.DataFrame(weights, columns=WEIGHTS),
        predictions=pd.DataFrame(predictions, columns=[*PREDICTIONS, *BESIDE_PREDICTIONS]).astype(
            dict.fromkeys(["probability", "abstained", "yes_probability"], float)
        ),
        labels=pd.DataFrame(labels, columns=LABELS),
        question_counts={text: answers.total() for text, answers in asked.by_question.items()},
        answer_images=reduce(or_, asked.by_question.values(), Counter[str]()),
        checkpoints={
            Run(name, seed): _in_project(steps[-1].model(name, seed), project)
            for name, seed in product(project.params.methods, project.params.seeds)
        },
        forward=pd.DataFrame(forward, columns=["method", "seed", "before", "blind"]),
        boxes=pd.DataFrame(boxes, columns=BOXES),
        epochs=pd.DataFrame(epochs, columns=EPOCHS),
        sizes={
            step.task.name: {split: SplitSize(**n) for split, n in step.prepared.sizes().items()}
            for step in steps
        },
        devices=sorted(filter(None, devices)),
        teachers=[teacher for step in steps for teacher in _teachers(step)],
        has_untested_teacher=project.uses_vlm and not project.params.teacher.tested,
        keeps_best_epoch=project.params.train.keep == "best",
        controls=project.controls,
        unmatched_controls=project.unmatched_controls,
        rare_answers={
            step.task.name: rare
            for step, evaluation in evaluations.items()
            for rare in evaluation.rare_answers
            if rare.method in project.params.methods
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


def _in_project(path: Path, project: ContinualProject) -> str:
    return (WORK / path.relative_to(project.work)).as_posix()


def _read_evaluation(step: Step) -> dict[str, Any]:
    """The JSON of a step's evaluation. One that release 0.1.0 froze takes each task's own floor."""
    evaluation = read_versioned(step.evaluation_file, FORMAT_VERSION)
    if "floors" not in evaluation:
        evaluation["floors"] = [
            {"task": task, "split": split, **(step.so_far[task - 1].prepared.floor(split) or {})}
            for task, split in dict.fromkeys((r["task"], r["split"]) for r in evaluation["scores"])
        ]
    return evaluation


def _parsed(step: Step, evaluation: dict[str, Any]) -> Evaluation:
    """The JSON as a record. A frozen step is marked as later ones are, where its rows are left."""
    for record in (*evaluation["scores"], *evaluation["floors"]) if step.frozen else ():
        task = step.so_far[record["task"] - 1]
        if record["split"] in task.splits:
            now = marked(task.rows(record["split"]), record["predictions"])
            record.update({name: now[name] for name in now.keys() & record.keys()})
    rare = [notes for notes in evaluation.get("notes", []) if "rare_answer_rows" in notes]
    return TypeAdapter(Evaluation).validate_python(evaluation | {"rare_answers": rare})


def _of_run(records: Sequence[OfRun], method: str, seed: int) -> list[OfRun]:
    return [record for record in records if (record.method, record.seed) == (method, seed)]


def _measure_lines(scores: SplitScores) -> Iterator[Line]:
    """The columns of MEASURES from `split` on: a line for all the rows, and one for each type."""
    values = attrgetter(*EVERY_SCORE)
    yield scores.split, "", len(scores.predictions), *values(scores)
    for kind, measures in scores.by_type.items():
        yield scores.split, kind, measures.rows, *values(measures)


def _prediction_lines(
    scores: StudentScores, floors: Sequence[SplitScores], rows: Sequence[Row]
) -> Iterator[Line]:
    """The columns of PREDICTIONS from `image` on, and BESIDE_PREDICTIONS, for each row."""
    floor = next(f for f in floors if (f.task, f.split) == (scores.task, scores.split))
    unknown = [None] * len(rows)
    chances = scores.probabilities or unknown, scores.answer_probabilities or unknown
    others = scores.abstained or unknown, scores.yes_probabilities or unknown
    lines = zip(rows, scores.predictions, floor.predictions, *chances, *others, strict=True)
    for n, (row, predicted, guess, chance, of_answer, abstained, of_yes) in enumerate(lines):
        said = row.image, row.question, row.truth_for(predicted), predicted
        beside = n, row.group, row.image_key, guess == row.truth_for(guess), abstained, of_yes
        yield *said, row.id or str(n + 1), row.type, chance, of_answer, *beside


def _epoch_lines(training: Training) -> Iterator[Line]:
    """The epoch, series and value of each point on a student's curves."""
    curves = training.curves or Curves()
    series = {VALIDATION: curves.validation, "loss": training.losses or []}
    if len(curves.terms) > 1:
        series |= {f"loss: {name}": values for name, values in curves.terms.items()}
    for name, values in series.items():
        yield from ((epoch, name, value) for epoch, value in enumerate(values, 1))


def _teachers(step: Step) -> Iterator[TeacherRecord]:
    methods = [method for method, _ in step.project.runs]
    if step.number > 1 and step.project.uses_vlm:
        taught = [method for method in methods if method.uses_vlm]
        yield from _teachers_in(step.teacher_file, "teacher", step, taught)
    if taught := [method for method in methods if method.transfer_source == "teachers"]:
        yield from _teachers_in(step.transfer_file, "transfer teacher", step, taught)


def _teachers_in(
    file: Path, role: str, step: Step, taught: list[type[Method]]
) -> Iterator[TeacherRecord]:
    """Each teacher in the file, with the epochs that it served the `taught` runs."""
    training, options = step.project.params.training_of(step.task), step.project.options
    served = sum(method.training(training, options[method.name]).epochs for method in taught)
    about = {"step": step.number, "task": step.task.name, "role": role, "epochs_served": served}
    first = read_versioned(file, FORMAT_VERSION)
    saved = [{"split": _teacher_split(step)} | one for one in (first, *first.get("others", []))]
    teachers = TypeAdapter(list[TeacherRecord]).validate_python([about | one for one in saved])
    # One model may teach twice, with other settings.
    names = Counter(teacher.name for teacher in teachers)
    for n, teacher in enumerate(teachers, 1):
        yield replace(teacher, name=f"{teacher.name} ({n})") if names[teacher.name] > 1 else teacher


def _teacher_split(step: Step) -> str:
    """The split that a teacher was measured on, for a teacher.json that does not name it."""
    if step.validation_store.exists():
        return "val"
    return "train" if step.vlm_store.exists() else "unknown"


def student_costs(project: ContinualProject, methods: list[str]) -> dict[str, float]:
    """By method, the mean seconds that a test row takes. One that cannot be timed is absent."""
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
    """The encoders' time for one row, or 0 if the bank has no record of it."""
    encoders = Encoders.saved_with(student, bank)
    spent = seconds_spent(encoders.passes(rows), bank) if encoders.images else None
    return (spent or 0) / len(rows)


def _network_seconds(student: Checkpoint, tasks: Tested, bank: Bank) -> float:
    """The student's time for one row. The bank keeps it, so that a second report is the same."""
    timed = digest([student.recipe, [[row.key for row in rows] for rows, _ in tasks]])
    memo = bank.memo(timed, "seconds")
    with suppress(LogitbankError):
        return float(read_sealed(memo, MEMO_VERSION)["seconds"])
    measured = _measure(student, tasks)
    if bank.writable:
        write_sealed(memo, {"seconds": measured}, MEMO_VERSION)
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
