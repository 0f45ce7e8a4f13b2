"""What a project found, in a few plain sentences."""

import math
from collections.abc import Iterable, Iterator

import pandas as pd

from logitbank.pipeline.data.text import counted
from logitbank.pipeline.report import questions
from logitbank.pipeline.report.calibration import calibration_error
from logitbank.pipeline.report.differences import Comparison
from logitbank.pipeline.report.results import Results, is_below

# An answer is hidden if less than half of it is found, and its question's accuracy is so far above.
LOW_RECALL, HIDING_GAP = 0.5, 0.3


def findings(results: Results) -> dict[str, str]:
    """The sentences on each topic that the project has something to say of."""
    topics = {"Student to use": _student_to_use(results)}
    if not results.summary.empty:
        comparison = None if results.last_predictions.empty else Comparison(results)
        topics = {
            "Accuracy": _best_method(results, comparison),
            "Teacher": _teacher(results, comparison),
            "Floor": _floor(results),
            **topics,
            "Weak spot": _hidden_answer(results),
        }
    return {topic: text for topic, said in topics.items() if (text := " ".join(said))}


def _best_method(results: Results, comparison: Comparison | None) -> Iterator[str]:
    means = _final_means(results)
    best, *others = results.contenders(means.index)
    keeping = [method for method in means.index if method not in (best, *others)]
    name, tasks = results.display_name(best), results.tasks_at(results.last_step)
    where = f"on {tasks[0]}" if len(tasks) == 1 else f"as a mean over {len(tasks)} tasks"
    if others:
        among = " of the methods that keep no old rows" if keeping else ""
        yield f"{name} has the highest final test accuracy{among}: {means[best]:.3f}, {where}."
        if comparison:
            yield f"It {_standing(results, comparison, best, others[0])}."
    else:
        yield f"{name} has a final test accuracy of {means[best]:.3f}, {where}."
    if keeping:
        name, mean = results.display_name(keeping[0]), means[keeping[0]]
        yield f"{name}, which keeps old rows, has {mean:.3f}."


def _standing(results: Results, comparison: Comparison, first: str, second: str) -> str:
    """The words after the first method's name that set it beside the second."""
    found, other = comparison.between(first, second), results.display_name(second)
    where = " on the tasks whose test rows remain" if results.predictions_notice else ""
    if not (round(found.mean, 3) or found.is_clear):
        return f"is level with {other}{where}"
    gap = f"is {abs(found.mean):.3f} {'above' if found.mean > 0 else 'below'} {other}{where}"
    if math.isnan(found.margin):
        few = "one seed" if results.summary.seed.nunique() == 1 else "a task with one test image"
        return f"{gap}, but {few} cannot show whether that is luck"
    if not found.is_clear:
        return f"{gap}, which may be luck"
    only = " on these test videos only" if comparison.sample.small_tasks else ""
    return f"{gap}, which is a clear difference{only}"


def _teacher(results: Results, comparison: Comparison | None) -> Iterator[str]:
    if not results.teachers:
        yield "No student here has learnt from a frozen teacher."
        return
    means, unmeasured = _final_means(results), []
    for method, controls in results.controls.items():
        # A gain must hold against the best of them.
        control = next((name for name in means.index if name in controls), None)
        if not (control and comparison):
            unmeasured.append(method)
            continue
        gain, name = comparison.between(method, control), results.display_name(method)
        if gain.is_clear:
            verdict = f"The teacher {'helped' if gain.mean > 0 else 'harmed'} {name}"
        else:
            verdict = f"It is not shown that the teacher helped {name}"
        yield f"{verdict}: it {_standing(results, comparison, method, control)}."
    if unmeasured or not results.controls:
        whom = f" {_names(results, unmeasured, 'or')}" if unmeasured else ""
        example = [control for method in unmeasured for control in results.controls[method]]
        such = f", such as {example[0]}" if example else ""
        yield (
            f"Whether the teacher helped{whom} is not measured. That needs a control (the "
            f"method without its teacher{such}) on the same test rows."
        )


def _floor(results: Results) -> Iterator[str]:
    means, floors = _final_means(results), results.floors(results.last_step).accuracy
    yield f"A guess from the question alone, with no image, scores {floors.mean():.3f}."
    if below := [method for method in means.index if method in results.below_floor]:
        yield f"{_names(results, below)} {'ends' if len(below) == 1 else 'end'} below that."
    else:
        yield "No method ends below that."
    best, last = results.contenders(means.index)[0], results.summary
    by_task = last[(last.method == best) & (last.step == results.last_step)].groupby("task")
    under = is_below(by_task.accuracy.mean().reindex(floors.index), floors)
    if best not in below and under.any():
        yield f"{results.display_name(best)} is below the guess on {_listed(under.index[under])}."


def _student_to_use(results: Results) -> Iterator[str]:
    if not (run := results.chosen):
        yield "None is recommended, as there are no validation rows to choose by."
        return
    validated = results.after_last_task["val"]
    scores = questions.of_run(validated, run).accuracy
    how = "chosen on validation rows" if len(results.checkpoints) > 1 else "the only one"
    yield f"{results.name_of_run(run)}, {how}, is in {results.checkpoints[run]}."
    if len(scores):
        floors = results.floors(len(results.splits), "val").accuracy
        where = "" if len(floors) == len(results.splits) else f" on {_listed(floors.index)}"
        below = is_below(pd.Series([scores.mean()]), floors.mean()).all()
        doubt = f", below the {floors.mean():.3f} of a guess with no image" if below else ""
        yield f"Its validation accuracy{where} is {scores.mean():.3f}{doubt}."
    if len(lines := questions.of_run(results.last_predictions, run).dropna(subset="abstained")):
        yield (
            f"It abstains on {int(lines.abstained.sum()):,} of {counted(len(lines), 'test row')}, "
            f"and its calibration error is {calibration_error(lines):.3f}."
        )
    elif len(questions.of_run(results.last_predictions, run)):
        yield "It cannot abstain, as one of its steps was frozen before release 0.3.0."


def _hidden_answer(results: Results) -> Iterator[str]:
    run = results.shown_run
    found = questions.recall(questions.of_run(questions.quotable(results), run))
    totals = found.groupby(["task", "question"])[["found", "rows"]].transform("sum")
    found["accuracy"] = totals.found / totals.rows
    found["gap"] = found.accuracy - found.recall
    is_named = (found.question != questions.OTHER_QUESTIONS) & (
        found.answer != questions.OTHER_ANSWERS
    )
    is_hidden = (found.recall < LOW_RECALL) & (found.gap >= HIDING_GAP)
    hidden = found[is_named & is_hidden & (found.rows >= questions.COMMON)]
    for worst in hidden.nlargest(1, "gap").itertuples():
        yield (
            f"Asked “{worst.question}” in {worst.task}, {results.name_of_run(run)} has a test "
            f"accuracy of {worst.accuracy:.3f}, but finds the answer “{worst.answer}” in "
            f"{worst.found:,} of {worst.rows:,} rows."
        )
    if len(hidden) > 1:
        yield f"It has {counted(len(hidden) - 1, 'more such weak spot')}."


def _final_means(results: Results) -> "pd.Series[float]":
    """Each method's final test accuracy, the highest first."""
    means = results.final("accuracy").groupby("method").mean()[list(results.methods)]
    return means.sort_values(ascending=False, kind="stable")


def _names(results: Results, methods: Iterable[str], joint: str = "and") -> str:
    return _listed(map(results.display_name, methods), joint)


def _listed(names: Iterable[str], joint: str = "and") -> str:
    *first, last = names
    # Some display names have commas of their own.
    comma = "; " if any("," in name for name in (*first, last)) else ", "
    return f"{comma.join(first)} {joint} {last}" if first else last
