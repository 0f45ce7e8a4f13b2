import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit

from logitbank.cache.errors import LogitbankError
from logitbank.stages.options import AsJson

if TYPE_CHECKING:
    from logitbank.pipeline.data.task import Task

ANSWERS_SHOWN = 8


def check(
    folder: Annotated[Path, Argument(metavar="TASK", help="A task or a project.")] = Path(),
    as_json: AsJson = False,
) -> None:
    """Read a task, or a project's tasks, and say what is in them and what is wrong."""
    from logitbank.pipeline.data.checking import findings
    from logitbank.pipeline.data.task import scan_task
    from logitbank.stages.continual.project import Project
    from logitbank.stages.project.layout import PARAMS
    from logitbank.stages.project.params import is_study

    is_project = (folder / PARAMS).is_file()
    if is_study(folder):
        reports = findings(_study_tasks(folder))
    elif is_project:
        from logitbank.stages.continual.surveying import scan_tasks

        reports = [*scan_tasks(Project.open(folder), None)[1].values()]
    else:
        reports = findings([scan_task(folder)])
    if as_json:
        print(json.dumps({"tasks": reports} if is_project else reports[0]))
    else:
        print("\n\n".join(map(_in_words, reports)))
    raise Exit(any(report["errors"] or report["warnings"] for report in reports))


def _study_tasks(folder: Path) -> list["Task"]:
    """As the project uses them: all but the first are only tested on."""
    from logitbank.pipeline.data.task import Problem, scan_task
    from logitbank.stages.lvlm.project import as_outside, study_params
    from logitbank.stages.project.places import locate

    main, *others = (scan_task(locate(task.path, folder)) for task in study_params(folder).tasks)
    tasks = [main]
    for task in others:
        try:
            tasks.append(as_outside(task, main) if task.rows else task)
        except LogitbankError as error:
            tasks.append(
                replace(task, rows=[], problems=[*task.problems, Problem(None, str(error))])
            )
    return tasks


def _in_words(report: dict[str, Any]) -> str:
    splits = ", ".join(f"{count:,} {split}" for split, count in report["splits"].items())
    answers = [f"{answer} {count:,}" for answer, count in report["answers"].items()]
    more = ", …" * (len(answers) > ANSWERS_SHOWN)
    lines = [
        f"{report['rows']:,} rows ({splits or 'none usable'}) on {report['images']:,} images",
        f"split: {report['split']}",
        *(f"overlap: {overlap}" for overlap in report["overlap"]),
        f"{len(answers):,} answers: {', '.join(answers[:ANSWERS_SHOWN])}{more}",
    ]
    if report["imbalance"] is not None:
        lines.append(f"imbalance ratio in train: {report['imbalance']:.1f}")
    if report["question_only_accuracy"] is not None:
        lines.append(f"question-only accuracy on test: {report['question_only_accuracy']:.3f}")
    for kind in ("error", "warning", "note"):
        for found in report[f"{kind}s"]:
            where = f", line {found['line']}" if found["line"] else ""
            lines.append(f"{kind}{where}: {found['message']}")
    return "\n  ".join([report["task"], *lines])
