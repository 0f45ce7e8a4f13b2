"""The report's tables."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd

from logitbank.pipeline.methods import ABLATIONS, LmtPlusPlus
from logitbank.pipeline.report.results import FLOOR, Results
from logitbank.pipeline.report.statistics import continual_measures, paired_difference
from logitbank.pipeline.report.table import Cell, Spread, Table

SCORES = {"accuracy": "accuracy", "macro_f1": "macro F1"}
OVER_SEEDS = "Mean ± standard deviation over seeds."
FREQUENCY_EDGES = [0, 1, 10, 100, math.inf]
FREQUENCY_NAMES = ["never seen", "1 to 9 rows", "10 to 99 rows", "100 rows or more"]


def all_tables(results: Results) -> dict[str, Table]:
    if results.summary.empty:
        return {}
    tables = [
        headline(results),
        *paper_tables(results),
        *differences(results),
        continual(results),
        *(matrix(results, method) for method in results.methods),
        weights(results),
        recall_by_frequency(results),
        teacher(results),
    ]
    return {t.name: replace(t, note=" ".join([t.note, *results.notices])) for t in tables if t.rows}


def headline(results: Results) -> Table:
    step, f1 = results.last_step, results.final("macro_f1")
    rows: list[list[Cell]] = [
        [method, *_at_step(results, method, step, "accuracy"), Spread.of(f1.loc[[method]]), keeps]
        for method, keeps in results.methods.items()
    ]
    floor_f1 = float(results.floor_by_step("macro_f1")[step])
    rows.append([FLOOR, *_floors(results, step, "accuracy"), floor_f1, "never sees an image"])
    header = ["method", *results.tasks_at(step), "mean", "macro F1", "keeps from old tasks"]
    return Table("final", "Test accuracy after the last step", OVER_SEEDS, header, rows)


def paper_tables(results: Results) -> Iterator[Table]:
    """Tables II to V: the methods and the ablations, by accuracy and by macro F1."""
    ablations = [m.name for m in ABLATIONS if m.name in results.methods]
    groups = {"methods": [name for name in results.methods if name not in ablations]}
    if ablations:
        groups["ablations"] = ablations + [LmtPlusPlus.name] * (LmtPlusPlus.name in results.methods)
    steps = [int(n) for n in results.summary.step.unique() if n > 1 or n == results.last_step]
    header = [f"step {n}: {task}" for n in steps for task in (*results.tasks_at(n), "mean")]
    for (group, methods), (score, label) in itertools.product(groups.items(), SCORES.items()):
        rows: list[list[Cell]] = [
            [method, *(cell for n in steps for cell in _at_step(results, method, n, score))]
            for method in methods
        ]
        rows.append([FLOOR, *(cell for n in steps for cell in _floors(results, n, score))])
        title = f"{group.capitalize()}: test {label} at each step"
        yield Table(f"{group}-{score}", title, OVER_SEEDS, ["method", *header], rows)


def differences(results: Results) -> Iterator[Table]:
    last = results.predictions[results.predictions.step == results.last_step]
    if last.empty:
        return
    last = last.assign(right=(last.answer == last.prediction).astype(float))
    right = last.pivot(index=["task", "frame", "row"], columns=["method", "seed"], values="right")

    def compared(first: str, second: str) -> list[Cell]:
        found = paired_difference(pd.DataFrame(right[first] - right[second]))
        verdict = f"{first if found.mean > 0 else second} is better"
        if not found.is_clear:
            verdict = "too few seeds or frames" if math.isnan(found.margin) else "no clear winner"
        return [
            first,
            second,
            found.mean,
            found.mean - found.margin,
            found.mean + found.margin,
            verdict,
        ]

    names = list(results.methods)
    reference = LmtPlusPlus.name if LmtPlusPlus.name in names else names[0]
    header = ["method", "against", "difference", "from", "to", "verdict"]
    note = (
        "In final mean accuracy, paired by seed and test row. The 95% interval is over seeds and "
        "test frames, for each pair by itself. Frames of one video are alike, which it cannot see."
    )
    if set(last.task) != set(results.tasks_at(results.last_step)):
        note += (
            f" It covers only the tasks whose test rows remain: {', '.join(last.task.unique())}."
        )
    against = [compared(name, reference) for name in names if name != reference]
    yield Table("differences", f"Differences from {reference}", note, header, against)
    pairs = [compared(*pair) for pair in itertools.combinations(names, 2)]
    yield Table("all-differences", "Differences between all pairs", note, header, pairs)


def continual(results: Results) -> Table:
    forward = results.forward.assign(gain=results.forward.before - results.forward.untrained)
    rows: list[list[Cell]] = []
    for method, own in results.summary.groupby("method", sort=False):
        measures = pd.DataFrame(
            continual_measures(run.pivot(index="step", columns="task", values="accuracy"))
            for _, run in own.groupby("seed")
        )
        gains = forward[forward.method == method].groupby("seed").gain.mean()
        rows.append([str(method), *(Spread.of(measures[m]) for m in measures), Spread.of(gains)])
    floor = results.floor_by_step("accuracy")
    rows.append([FLOOR, float(floor.iloc[-1]), float(floor.mean()), *[math.nan] * 3])
    header = [
        "final average",
        "incremental average",
        "forgetting",
        "backward transfer",
        "forward transfer",
    ]
    return Table(
        "continual",
        "Forgetting and transfer",
        f"In accuracy. {OVER_SEEDS}",
        ["method", *header],
        rows,
    )


def matrix(results: Results, method: str) -> Table:
    own, tasks = (
        results.summary[results.summary.method == method],
        list(results.summary.task.unique()),
    )
    rows: list[list[Cell]] = [
        [f"step {step}", *(Spread.of(at.accuracy[at.task == task]) for task in tasks)]
        for step, at in own.groupby("step")
    ]
    rows.append([FLOOR, *results.floors.accuracy[tasks]])
    return Table(
        f"matrix-{method}", method, f"Test accuracy. {OVER_SEEDS}", ["after", *tasks], rows
    )


def weights(results: Results) -> Table:
    names = {"alpha": "α", "beta": "β", "chi": "χ", "acc_past": "past students' accuracy"}
    names |= {"acc_llm": "VLM's accuracy", "imbalance": "imbalance ratio"}
    rows: list[list[Cell]] = [
        [own.method.iloc[0], int(own.step.iloc[0]), *(float(own[name].mean()) for name in names)]
        for _, own in results.taught.groupby(["method", "step"], sort=False)
    ]
    note = "Means over seeds. Accuracies are on the step's training rows."
    return Table("weights", "Weights by step", note, ["method", "step", *names.values()], rows)


def recall_by_frequency(results: Results) -> Table:
    last = results.predictions[results.predictions.step == results.last_step]
    guessed = last.drop_duplicates(["task", "row"]).assign(
        method=FLOOR, prediction=lambda t: t.floor
    )
    last = pd.concat([last, guessed], ignore_index=True)
    recalls = (last.answer == last.prediction).groupby([last.method, last.seed, last.answer]).mean()
    table = recalls.rename("recall").reset_index()
    counts = table.answer.map(results.answer_counts).fillna(0).astype(int)
    table["band"] = pd.cut(counts, FREQUENCY_EDGES, right=False, labels=FREQUENCY_NAMES)
    sizes = table.groupby("band", observed=True).answer.nunique()
    means = table.groupby(["method", "band", "seed"], observed=True).recall.mean()
    rows: list[list[Cell]] = [
        [method, *(Spread.of(means[method][band]) for band in sizes.index)]
        for method in ([*results.methods, FLOOR] if len(table) else ())
    ]
    header = ["method", *(f"{band} ({size} answers)" for band, size in sizes.items())]
    note = (
        f"The mean recall of test answers after the last step, by their training rows. {OVER_SEEDS}"
    )
    return Table("recall", "Recall by answer frequency", note, header, rows)


def teacher(results: Results) -> Table:
    rows: list[list[Cell]] = []
    for step in results.teacher.to_dict("records"):
        spent, timed = step["seconds"], not pd.isna(step["seconds"])
        seconds: list[Cell] = (
            [round(spent), round(spent * (step["passes"] - 1))] if timed else ["not timed"] * 2
        )
        floor = float(results.floors.accuracy.get(step["task"], math.nan))
        rows.append(
            [
                step["step"],
                step["task"],
                step["name"],
                step["accuracy"],
                floor,
                step["cells"],
                step["passes"],
                *seconds,
            ]
        )
    header = [
        "step",
        "task",
        "teacher",
        "accuracy",
        FLOOR,
        "cells",
        "epochs served",
        "seconds spent",
        "seconds saved",
    ]
    note = (
        "Its accuracy is that of the lowest V, on the training rows; the floor is on test rows. "
        "Saved is an estimate: the same scorer run again in every epoch of every run that uses it."
    )
    return Table("teacher", "The VLM teacher", note, header, rows)


def _at_step(results: Results, method: str, step: int, score: str) -> list[Spread]:
    """Each task's score, and then their mean."""
    own = results.summary[(results.summary.method == method) & (results.summary.step == step)]
    tasks = [Spread.of(own[score][own.task == task]) for task in results.tasks_at(step)]
    return [*tasks, Spread.of(own.groupby("seed")[score].mean())]


def _floors(results: Results, step: int, score: str) -> Sequence[float]:
    floors = results.floors[score][results.tasks_at(step)]
    return [*floors, float(floors.mean())]
