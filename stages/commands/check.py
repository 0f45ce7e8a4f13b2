import json
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from logitbank.stages.options import AsJson

ANSWERS_SHOWN = 8
EXAMPLES_SHOWN = 3
LEVELS = ("error", "warning", "note")


def check(
    folder: Annotated[Path, Argument(metavar="TASK", help="A task or a project.")] = Path(),
    every: Annotated[
        bool, Option("--all", help="List every problem, and not a few of each kind.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Read a task, or a project's tasks, and say what is in them and what is wrong."""
    from logitbank.pipeline.data.checking import findings
    from logitbank.pipeline.data.task import scan_task
    from logitbank.stages.project.layout import PARAMS

    if is_project := (folder / PARAMS).is_file():
        from logitbank.stages.kinds import open_project
        from logitbank.stages.project.common_stages import Survey

        reports = Survey.of(open_project(folder)).findings()
    else:
        reports = findings([scan_task(folder)])
    if as_json:
        print(json.dumps({"tasks": reports} if is_project else reports[0]))
    else:
        print("\n\n".join(_in_words(report, every) for report in reports))
    raise Exit(any(report["errors"] or report["warnings"] for report in reports))


def _in_words(report: dict[str, Any], every: bool) -> str:
    splits = ", ".join(f"{count:,} {split}" for split, count in report["splits"].items())
    lines = [
        f"{report['rows']:,} rows ({splits or 'none usable'}) on {report['images']:,} images",
        f"split: {report['split']}",
        *(f"overlap: {overlap}" for overlap in report["overlap"]),
        _commonest(report["answers"], "answers"),
    ]
    if report["types"]:
        lines.append(_commonest(report["types"], "types"))
    if report["imbalance"] is not None:
        lines.append(f"imbalance ratio in train: {report['imbalance']:.1f}")
    if report["question_only_accuracy"] is not None:
        lines.append(f"question-only accuracy on test: {report['question_only_accuracy']:.3f}")
    if count := report["unanswerable"]:
        lines.append(f"test rows whose answer no training row has: {count:,}")
    return "\n  ".join([report["task"], *lines, *_problems(report, every)])


def _commonest(counts: dict[str, int], noun: str) -> str:
    shown = [f"{name} {count:,}" for name, count in islice(counts.items(), ANSWERS_SHOWN)]
    more = ", …" if len(counts) > ANSWERS_SHOWN else ""
    return f"{len(counts):,} {noun}: {', '.join(shown)}{more}"


def _problems(report: dict[str, Any], every: bool) -> list[str]:
    """How many there are of each kind, and then those that are shown."""
    from logitbank.pipeline.data.problems import Problem
    from logitbank.pipeline.data.text import counted

    sums, listed = [], []
    counts = Counter[tuple[str, str]]()
    for level in LEVELS:
        for problem in (Problem(**found) for found in report[f"{level}s"]):
            counts[level, problem.kind] += 1
            if every or not problem.kind or counts[level, problem.kind] <= EXAMPLES_SHOWN:
                listed.append(f"{level}{', ' if problem.line else ': '}{problem}")
    for (level, kind), count in counts.items():
        sums.append(f"{counted(count, level)}: {kind or 'about the whole task'}")
    if hidden := counts.total() - len(listed):
        listed.append(f"and {hidden:,} more, which --all lists")
    return [*sums, *listed]
