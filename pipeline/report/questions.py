"""Recall and confusion for each question. They go into Git, so they quote only common texts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from logitbank.pipeline.data.scores import NO, YES, average_precision
from logitbank.pipeline.report.results import Results, Run
from logitbank.pipeline.report.table import Cell, Table

# A text that goes with so many images singles out none.
COMMON = 5
# No answer has a capital, so this name is no answer's.
OTHER_QUESTIONS, OTHER_ANSWERS = "Other questions", "Other answers"
QUESTION = ["method", "seed", "task", "question"]
RECALL = [*QUESTION, "answer", "rows", "found", "recall", "average_precision"]
# The most that the page shows for a task, and for a question.
QUESTIONS_SHOWN, ANSWERS_SHOWN = 30, 12


@dataclass(frozen=True)
class Confusion:
    """One question on the page."""

    table: Table  # whose title is the question
    gist: str


def quotable(results: Results) -> pd.DataFrame:
    """The last predictions, with all rare questions under one name, and all rare answers."""
    lines = results.last_predictions
    images = lines.groupby(["task", "question"]).frame.transform("nunique")
    questions = [text for text, rows in results.question_counts.items() if rows >= COMMON]
    answers = [name for name, count in results.answer_images.items() if count >= COMMON]
    answers += [YES, NO]
    is_common = lines.question.isin(questions) & (images >= COMMON)
    return _pooling_answers(lines, answers).assign(
        question=lines.question.where(is_common, OTHER_QUESTIONS),
        yes_probability=lines.yes_probability.where(is_common),
    )


def recall(lines: pd.DataFrame) -> pd.DataFrame:
    """For each question and true answer: its `rows`, and how many of them were `found`."""
    counts = lines.groupby([*QUESTION, "answer"]).right.agg(rows="size", found="sum")
    precisions = {
        (*question, YES): average_precision([*(of_it.answer == YES)], [*of_it.yes_probability])
        for question, of_it in lines.dropna(subset="yes_probability").groupby(QUESTION)
    }
    counts["recall"] = counts.found / counts.rows
    counts["average_precision"] = [precisions.get(place, math.nan) for place in counts.index]
    return counts.reset_index()[RECALL]


def confusion(lines: pd.DataFrame) -> pd.DataFrame:
    """For each question, the `rows` of each pair of a true answer and a prediction."""
    return lines.groupby([*QUESTION, "answer", "prediction"]).size().reset_index(name="rows")


def of_run(lines: pd.DataFrame, run: Run) -> pd.DataFrame:
    return lines[(lines.method == run.method) & (lines.seed == run.seed)]


def confusions(lines: pd.DataFrame) -> dict[str, list[Confusion]]:
    """By task, one run's most asked questions, and then all its other questions as one."""
    return {str(task): list(_of_task(some)) for task, some in lines.groupby("task", sort=False)}


def _of_task(lines: pd.DataFrame) -> Iterator[Confusion]:
    named = _commonest(lines.question[lines.question != OTHER_QUESTIONS], QUESTIONS_SHOWN)
    for question in sorted(named):
        yield _confusion(question, lines[lines.question == question])
    if len(others := lines[~lines.question.isin(named)]):
        pooled = others.assign(question=OTHER_QUESTIONS, yes_probability=math.nan)
        yield _confusion(OTHER_QUESTIONS, pooled)


def _confusion(question: str, lines: pd.DataFrame) -> Confusion:
    mentioned = pd.concat([lines.answer, lines.prediction])
    lines = _pooling_answers(lines, _commonest(mentioned, ANSWERS_SHOWN))
    found, counts = recall(lines).set_index("answer"), pd.crosstab(lines.answer, lines.prediction)
    names = sorted({*counts.index, *counts.columns}, key=lambda n: (n == OTHER_ANSWERS, n))
    counts = counts.reindex(columns=names, fill_value=0)
    tallies = found.found.map("{:,}".format) + " of " + found.rows.map("{:,}".format)
    rows: list[list[Cell]] = [
        [name, tallies[name], float(found.recall[name]), *(n or "" for n in counts.loc[name])]
        for name in names
        if name in found.index
    ]
    gist = f"Accuracy {lines.right.mean():.3f}."
    if (precision := found.average_precision.dropna()).size:
        gist += f" Average precision {precision[YES]:.3f}."
    if len(missed := found[found.recall < 1].drop(OTHER_ANSWERS, errors="ignore")):
        worst = missed.sort_values(["recall", "rows"], ascending=[True, False]).index[0]
        gist += f" Lowest recall, {worst}: {tallies[worst]}."
    header = ["true answer", "found", "recall", *(f"said {name}" for name in names)]
    return Confusion(Table("", question, "", header, rows), gist)


def _commonest(texts: "pd.Series[str]", most: int) -> list[str]:
    return list(texts.groupby(texts.to_numpy()).size().nlargest(most).index)


def _pooling_answers(lines: pd.DataFrame, named: list[str]) -> pd.DataFrame:
    both = {name: lines[name] for name in ("answer", "prediction")}
    return lines.assign(
        **{n: said.where(said.isin(named), OTHER_ANSWERS) for n, said in both.items()}
    )
