"""The report's tables: the scores, the teachers beside their students, and the study's set-up."""

import itertools
import math
import platform
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple

import pandas as pd

from logitbank.cache.software import in_words, software
from logitbank.pipeline.data.text import counted
from logitbank.pipeline.methods import ABLATIONS, LmtPlusPlus
from logitbank.pipeline.report.calibration import abstention_table, calibration_table
from logitbank.pipeline.report.differences import differences
from logitbank.pipeline.report.results import (
    EVERY_SCORE,
    FLOOR,
    OVER_SEEDS,
    SCORES,
    Results,
    continual_measures,
)
from logitbank.pipeline.report.splits import splits_table
from logitbank.pipeline.report.table import Cell, MethodName, Size, Spread, Table, with_notices

FREQUENCY_EDGES = [0, 1, 10, 100, math.inf]
FREQUENCY_NAMES = ["never seen", "1 to 9 rows", "10 to 99 rows", "100 rows or more"]
MEASURED_ON = {
    "out of fold": "training rows, out of fold",
    "train": "training rows",
    "val": "validation rows",
    "unknown": "not recorded",
}
NOT_TIMED = "not timed"


def all_tables(results: Results) -> dict[str, Table]:
    splits = {
        table.name: table for table in (splits_table(results.splits), *set_up_tables(results))
    }
    if results.summary.empty:
        return splits
    tables = [
        headline(results),
        by_type(results),
        more_measures(results),
        labels(results),
        boxes(results),
        calibration_table(results),
        abstention_table(results),
        *paper_tables(results),
        *differences(results),
        continual(results),
        when_learnt(results),
        *(matrix(results, method) for method in results.every_method),
        weights(results),
        recall_by_frequency(results),
        frozen_teachers(results),
        teachers_and_students(results),
        rare_answers(results),
    ]
    return with_notices(tables, results.notices) | splits


def headline(results: Results) -> Table:
    step, f1 = results.last_step, results.final("macro_f1")
    rows: list[list[Cell]] = []
    for method in results.in_table_order(results.methods):
        scores = *_at_step(results, method, step, "accuracy"), Spread.of(f1.loc[[method]])
        size = Size(results.kept_bytes[method]) if method in results.kept_bytes else ""
        rows.append([results.named(method), *scores, size, results.methods[method]])
    floor_f1 = float(results.floor_by_step("macro_f1")[step])
    rows.append([FLOOR, *_floors(results, step, "accuracy"), floor_f1, "", "never sees an image"])
    scored = [*results.tasks_at(step), "mean", "macro F1"]
    header = ["method", *scored, "bytes kept", "keeps from old tasks"]
    title = f"Test accuracy after {_final_step(results)}"
    groups = ["", *(len(scored) - 1) * ["accuracy"], "", "", ""]
    note = f"{OVER_SEEDS} The bytes are all that it needs to go on, its student included."
    return Table("final", title, note, header, rows, groups=groups, best=scored)


def by_type(results: Results) -> Table:
    """Accuracy by type of question. It is empty if no row has a type."""
    last, floors = _at_the_end(results)
    typed = last[last.task.isin(last.task[last.type != ""])]
    sizes = typed.groupby(["task", "type"]).rows.first()
    tasks = results.tasks_at(results.last_step)
    places = sorted(sizes.index, key=lambda place: (tasks.index(place[0]), not place[1]))
    by_method, floor = typed.groupby(["method", "task", "type"]), floors.set_index(["task", "type"])
    rows: list[list[Cell]] = [
        [name, *(Spread.of(by_method.get_group((name.key, *at)).accuracy) for at in places)]
        for name in (_names(results, results.methods) if places else ())
    ]
    rows += [[FLOOR, *(float(floor.accuracy[at]) for at in places)]] if places else []
    header = [f"{task}: {kind or 'all'} ({sizes[task, kind]:,})" for task, kind in places]
    title = f"Test accuracy by type of question, after {_final_step(results)}"
    note, groups = f"In brackets, the test rows. {OVER_SEEDS}", ["", *(task for task, _ in places)]
    return Table("by-type", title, note, ["method", *header], rows, groups=groups, best=header)


def more_measures(results: Results) -> Table:
    last, floors = (lines[lines.type == ""] for lines in _at_the_end(results))
    means = last.groupby(["method", "seed"])[list(EVERY_SCORE)].mean()
    rows: list[list[Cell]] = [
        [name, *(Spread.of(means[score].loc[[name.key]]) for score in EVERY_SCORE)]
        for name in _names(results, results.methods)
    ]
    rows.append([FLOOR, *(float(floors[score].mean()) for score in EVERY_SCORE)])
    header, title = [*EVERY_SCORE.values()], f"Test measures after {_final_step(results)}"
    note = f"Each is a mean over the tasks. {OVER_SEEDS}"
    return Table("measures", title, note, ["method", *header], rows, best=header)


def labels(results: Results) -> Table:
    """The mean average precision. It is empty if no task has labels."""
    last = results.labels[results.labels.step == results.last_step].query("split == 'test'")
    is_floor = last.method == FLOOR
    tasks, rows = _by_task(results, last[~is_floor], "mean_ap")
    rows += [[FLOOR, *last[is_floor].set_index("task").mean_ap.reindex(tasks)]] if rows else []
    title = f"Test mean average precision (mAP) after {_final_step(results)}"
    note = f"Over the labels that some test frame has, by the probability of “yes”. {OVER_SEEDS}"
    return Table("labels", title, note, ["method", *tasks], rows, best=tasks)


def boxes(results: Results) -> Table:
    """How well the students look where the test rows' boxes are. It is empty without boxes."""
    last = results.boxes[results.boxes.step == results.last_step]
    tasks, rows = _by_task(results, last, "miou")
    title = f"Where the students look, after {_final_step(results)}"
    note = f"The mean IoU of that box with the true one, on test rows that have one. {OVER_SEEDS}"
    return Table("boxes", title, note, ["method", *tasks], rows, best=tasks)


def paper_tables(results: Results) -> Iterator[Table]:
    """Tables II to V: the methods and the ablations, by accuracy and by macro F1."""
    ablations = [m.name for m in ABLATIONS if m.name in results.methods]
    groups = {"methods": [name for name in results.every_method if name not in ablations]}
    if ablations:
        reference = [name for name in results.methods if name == LmtPlusPlus.name]
        groups["ablations"] = ablations + reference
    steps = [int(n) for n in results.summary.step.unique() if n > 1 or n == results.last_step]
    header = [f"step {n}: {task}" for n in steps for task in (*results.tasks_at(n), "mean")]
    for (group, methods), (score, label) in itertools.product(groups.items(), SCORES.items()):
        rows: list[list[Cell]] = [
            [name, *(cell for n in steps for cell in _at_step(results, name.key, n, score))]
            for name in _names(results, methods)
        ]
        rows.append([FLOOR, *(cell for n in steps for cell in _floors(results, n, score))])
        title = f"{group.capitalize()}: test {label} at each step"
        file, above = f"{group}-{score}", ["", *(text.partition(":")[0] for text in header)]
        yield Table(file, title, OVER_SEEDS, ["method", *header], rows, groups=above, best=header)


def continual(results: Results) -> Table:
    forward = results.forward.assign(gain=results.forward.before - results.forward.blind)
    rows: list[list[Cell]] = []
    for method in results.in_table_order(results.methods):
        scores = results.summary[results.summary.method == method]
        measures = pd.DataFrame(
            continual_measures(run.pivot(index="step", columns="task", values="accuracy"))
            for _, run in scores.groupby("seed")
        )
        # A step that release 0.1.0 froze has no baseline, and then there is no mean.
        by_seed = forward[forward.method == method].groupby("seed").gain
        gains = [gain.mean(skipna=False) for _, gain in by_seed]
        spreads = *(Spread.of(measures[name]) for name in measures), Spread.of(gains)
        rows.append([results.named(method), *spreads])
    floor = results.floor_by_step("accuracy")
    rows.append([FLOOR, float(floor.iloc[-1]), float(floor.mean()), *[math.nan] * 3])
    header = [
        "method",
        "final average",
        "incremental average",
        "forgetting",
        "backward transfer",
        "forward transfer",
    ]
    note = (
        "In accuracy. Forward transfer is on each task before it is learnt, less that of the best "
        f"guess from the question alone among the answers known by then. {OVER_SEEDS}"
    )
    title, best = "Forgetting and transfer", header[1:]
    return Table("continual", title, note, header, rows, best=best, less_is_better=["forgetting"])


def when_learnt(results: Results) -> Table:
    """Each task's accuracy after its own step. It is empty if the study has one step."""
    steps = {task: step for step, task in enumerate(results.splits, 1)}
    fresh = results.summary[results.summary.step == results.summary.task.map(steps)]
    tasks, rows = list(fresh.task.unique()), list[list[Cell]]()
    for name in _names(results, results.methods) if len(steps) > 1 else ():
        lines = fresh[fresh.method == name.key]
        by_task = [Spread.of(lines.accuracy[lines.task == task]) for task in tasks]
        rows.append([name, *by_task, Spread.of(lines.groupby("seed").accuracy.mean())])
    floors = pd.Series([results.floors(steps[task]).accuracy[task] for task in tasks], dtype=float)
    rows += [[FLOOR, *floors, float(floors.mean())]] if rows else []
    title, header = "Test accuracy on each task, straight after learning it", [*tasks, "mean"]
    note = f"A method can forget little by learning little, which shows here. {OVER_SEEDS}"
    return Table("when-learnt", title, note, ["method", *header], rows, best=header)


def matrix(results: Results, method: str) -> Table:
    scores = results.summary[results.summary.method == method]
    tasks = list(results.summary.task.unique())
    rows: list[list[Cell]] = [
        [f"step {step}", *(Spread.of(at.accuracy[at.task == task]) for task in tasks)]
        for step, at in scores.groupby("step")
    ]
    rows.append([FLOOR, *results.floors(results.last_step).accuracy.reindex(tasks)])
    title, note = results.display_name(method), f"Test accuracy. {OVER_SEEDS}"
    return Table(f"matrix-{method}", title, note, ["after", *tasks], rows)


def weights(results: Results) -> Table:
    names = {"alpha": "α", "beta": "β", "chi": "χ", "acc_past": "past students' accuracy"}
    names |= {"acc_llm": "VLM's accuracy", "imbalance": "imbalance ratio"}
    splits: dict[int, set[str]] = {}
    weighed = [teacher for teacher in results.teachers if teacher.role == "teacher"]
    for teacher in weighed:
        splits.setdefault(teacher.step, set()).add(MEASURED_ON[teacher.split])
    rows: list[list[Cell]] = []
    for _, runs in results.taught.groupby(["method", "step"], sort=False):
        step = int(runs.step.iloc[0])
        measured_on = " and ".join(sorted(splits[step])) if runs.acc_llm.notna().any() else ""
        means = (float(runs[name].mean()) for name in names)
        rows.append([results.named(runs.method.iloc[0]), step, *means, measured_on])
    note = "Means over seeds. The past students' accuracy is on the step's training rows."
    if len(weighed) > len(splits):
        note += (
            " Where a step has several frozen teachers, the VLM's accuracy is the mean of theirs, "
            "and they share χ in proportion to their accuracies."
        )
    header = ["method", "step", *names.values(), "VLM measured on"]
    plain = ["α", "β", "χ", "imbalance ratio"]
    return Table("weights", "Weights by step", note, header, rows, not_shares=plain)


def recall_by_frequency(results: Results) -> Table:
    rows_once = results.last_predictions.drop_duplicates(["task", "row"])
    guessed = rows_once.assign(method=FLOOR, right=rows_once.floor_is_right)
    last = pd.concat([results.last_predictions, guessed], ignore_index=True)
    recalls = last.groupby(["method", "seed", "answer"]).right.mean()
    table = recalls.rename("recall").reset_index()
    counts = table.answer.map(results.answer_counts).fillna(0).astype(int)
    table["band"] = pd.cut(counts, FREQUENCY_EDGES, right=False, labels=FREQUENCY_NAMES)
    sizes = table.groupby("band", observed=True).answer.nunique()
    means = table.groupby(["method", "band", "seed"], observed=True).recall.mean()
    names = {name.key: name for name in _names(results, results.methods)} | {FLOOR: FLOOR}
    rows: list[list[Cell]] = [
        [name, *(Spread.of(means[method][band]) for band in sizes.index)]
        for method, name in (names.items() if len(table) else ())
    ]
    header = ["method", *(f"{band} ({counted(size, 'answer')})" for band, size in sizes.items())]
    note = (
        f"The mean recall of test answers after {_final_step(results)}, by their training rows. "
        f"{OVER_SEEDS} {results.predictions_notice}"
    )
    return Table("recall", "Recall by answer frequency", note, header, rows, best=header[1:])


def frozen_teachers(results: Results) -> Table:
    header = ["step", "task", "teacher", "accuracy", "measured on", FLOOR, "cells", "role"]
    header += ["epochs served", "seconds spent", "seconds saved"]
    rows: list[list[Cell]] = []
    for teacher in results.teachers:
        floor = float(results.floors(teacher.step).accuracy.get(teacher.task, math.nan))
        spent, served = teacher.seconds, teacher.epochs_served
        rows.append(
            [
                *(teacher.step, teacher.task, teacher.name),
                *(teacher.accuracy, MEASURED_ON[teacher.split], floor),
                *(teacher.cells, teacher.role, served),
                NOT_TIMED if spent is None else round(spent),
                NOT_TIMED if spent is None else round(spent * (served - 1)),
            ]
        )
    note = (
        "Its accuracy is that of its best answer. A teacher that was tuned on the step's training "
        "rows is measured on validation rows, and a fitted one out of fold. "
        "The floor is on test rows. Saved is an estimate: the same scorer run again in every epoch "
        "of every run that uses it."
    )
    return Table("teacher", "The frozen teachers", note, header, rows)


def teachers_and_students(results: Results) -> Table:
    """Their test accuracy and time, side by side. It is empty if no frozen teacher has taught."""
    tasks, rows = results.tasks_at(results.last_step), list[list[Cell]]()
    tests = results.teacher_tests.sort_values("role", kind="stable")
    for (role, name), scores in tests.groupby(["role", "name"], sort=False):
        accuracies = scores.groupby("task").accuracy.mean().reindex(tasks)
        cost = _milliseconds(scores.seconds_a_row.astype(float).mean(skipna=False))
        rows.append([str(name), str(role), *accuracies, accuracies.mean(skipna=False), cost])
    final = results.summary[results.summary.step == results.last_step]
    for method in results.compared if results.teachers else ():
        scores = final[final.method == method]
        by_task = [Spread.of(scores.accuracy[scores.task == task]) for task in tasks]
        mean = Spread.of(scores.groupby("seed").accuracy.mean())
        cost = _milliseconds(results.costs.get(method))
        rows.append([results.named(method), "student", *by_task, mean, cost])
    header = ["model", "role", *tasks, "mean", "ms a question"]
    note = " ".join(_teachers_caption(results))
    return Table("teachers-and-students", "Teachers and students on test rows", note, header, rows)


def rare_answers(results: Results) -> Table:
    rows: list[list[Cell]] = [
        [task, rare.rows, rare.rare_answer_rows] for task, rare in results.rare_answers.items()
    ]
    note = (
        "An analytic head leaves out each answer that goes with fewer than `min_images` images. "
        "It is fitted on every row, and the networks alone give those answers."
    )
    header = ["task", "training rows", "with an answer left out"]
    return Table("rare-answers", "What the analytic heads leave out", note, header, rows)


def set_up_tables(results: Results) -> Iterator[Table]:
    sizes: list[list[Cell]] = [
        [task, split, *(count or "" for count in astuple(size))]
        for task, splits in results.sizes.items()
        for split, size in splits.items()
    ]
    header = ["task", "split", "rows", "images", "groups"]
    note = "A group is a video or a patient."
    yield Table("sizes", "The size of each split", note, header, sizes)
    machine = {
        "software": f"{in_words(software())}, Python {platform.python_version()}",
        "trained on": ", ".join(results.devices) or "not recorded",
    }
    rows = [list(pair) for pair in (machine | results.set_up).items()]
    note = "The settings are named as in params.yaml, with the defaults filled in."
    yield Table("set-up", "How the study was run", note, ["part", "value"], rows)


def _names(results: Results, methods: Iterable[str]) -> list[MethodName]:
    return list(map(results.named, results.in_table_order(methods)))


def _by_task(
    results: Results, lines: pd.DataFrame, score: str
) -> tuple[list[str], list[list[Cell]]]:
    """The tasks that these lines have, and a table's row for each of their methods."""
    tasks, rows = list(lines.task.unique()), list[list[Cell]]()
    for name in _names(results, lines.method.unique()):
        own = lines[lines.method == name.key]
        rows.append([name, *(Spread.of(own[score][own.task == task]) for task in tasks)])
    return tasks, rows


def _final_step(results: Results) -> str:
    step = results.last_step
    return "the last step" if step == len(results.splits) else f"step {step}"


def _at_the_end(results: Results) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The last test measures of the methods, and of the floor."""
    methods, floors = (
        lines[(lines.step == results.last_step) & (lines.split == "test")]
        for lines in (results.measures, results.floor_measures)
    )
    return methods, floors


def _at_step(results: Results, method: str, step: int, score: str) -> list[Spread]:
    """Each task's score, and then their mean."""
    lines = results.summary[(results.summary.method == method) & (results.summary.step == step)]
    tasks = [Spread.of(lines[score][lines.task == task]) for task in results.tasks_at(step)]
    return [*tasks, Spread.of(lines.groupby("seed")[score].mean())]


def _floors(results: Results, step: int, score: str) -> Sequence[float]:
    floors = results.floors(step)[score][results.tasks_at(step)]
    return [*floors, float(floors.mean())]


def _milliseconds(seconds: float | None) -> Cell:
    return NOT_TIMED if seconds is None or math.isnan(seconds) else f"{1000 * seconds:.1f}"


def _teachers_caption(results: Results) -> Iterator[str]:
    yield (
        "A teacher is scored on each task that it taught, and a student after the last step. "
        "The time is for the test rows, on whichever machine scored them, with the encoders and "
        "without loading any model. An image's questions share its time."
    )
    if "teacher" in set(results.teacher_tests.role):
        yield "Those under `teacher` give their own best answer, whatever `distill` says."
    if results.has_untested_teacher:
        yield "To have `teacher` scored on test rows, set `teacher.tested` to true."
    for method, controls in results.controls.items():
        if controls and not set(controls) & set(results.methods):
            yield f"To measure what {method} gains from it, add {controls[0]} to `methods`."
