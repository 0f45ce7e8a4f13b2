import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit

from logitbank.stages.options import AsJson

ANSWERS_SHOWN = 8


def check(
    folder: Annotated[Path, Argument(metavar="TASK", help="A task or a project.")] = Path(),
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
        print("\n\n".join(map(_in_words, reports)))
    raise Exit(any(report["errors"] or report["warnings"] for report in reports))


def _in_words(report: dict[str, Any]) -> str:
    splits = ", ".join(f"{count:,} {split}" for split, count in report["splits"].items())
    answers = [f"{answer} {count:,}" for answer, count in report["answers"].items()]
    more = ", …" if len(answers) > ANSWERS_SHOWN else ""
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
