"""The `logitbank` command."""

import atexit
import gc
import logging
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from logitbank.cache.errors import LogitbankError
from logitbank.stages.commands import (
    bank,
    export,
    lvlm,
    mistakes,
    models,
    predict,
    project,
    retire,
    speed,
    stages,
    tasks,
)

PANELS: dict[str, list[Callable[..., None]]] = {
    "Tasks": [
        tasks.check,
        tasks.import_,
        tasks.generate_qa,
        tasks.add_unlabelled,
        tasks.split_task,
    ],
    "Projects": [
        project.init,
        project.results,
        project.search,
        project.average_orders,
        project.cross_validate,
        project.add_task,
        retire.retire,
        project.write_dvc,
    ],
    "Stages": [
        stages.draw_demo,
        stages.survey,
        stages.prepare,
        stages.cache_features,
        stages.cache_transfer,
        stages.cache_llm,
        stages.cache_teacher,
        stages.weights,
        stages.train_student,
        stages.evaluate,
        stages.report,
    ],
    "Surgical-LVLM": [
        lvlm.write_conversations,
        lvlm.convert_conversations,
        lvlm.tune_lvlm,
        stages.cache_replies,
        lvlm.train_grounding,
        lvlm.evaluate_lvlm,
    ],
    "Trained models": [
        models.ask,
        models.questions,
        predict.predict,
        models.copy_student,
        export.export,
    ],
    "Mistakes": [mistakes.review, mistakes.explain],
    "Stores and the bank": [bank.import_scores, bank.inspect, bank.verify, bank.gc],
    "Speed": [speed.plan, speed.bench],
}


def _watched(command: Callable[..., None]) -> Callable[..., None]:
    """The command, made to note what it writes from a given task, so that `retire` finds it."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        if not isinstance(arguments.get("task"), Path):
            return command(**arguments)
        from logitbank.stages.project.by_hand import watching

        with watching(arguments):
            return command(**arguments)

    return run


app = typer.Typer(
    help="Score each teacher once, and train any number of students from the scores.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for panel, commands in PANELS.items():
    for command in commands:
        name = command.__name__.strip("_").replace("_", "-")
        app.command(name, rich_help_panel=panel)(_watched(command))


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("logitbank", version("logitbank"))
        raise typer.Exit


VERSION = typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")


@app.callback()
def _before_command(context: typer.Context, _: Annotated[bool, VERSION] = False) -> None:
    from logitbank.cache.bank import project_home
    from logitbank.stages.project.layout import RETIRING

    begun = project_home() / RETIRING
    if begun.exists() and context.invoked_subcommand not in ("retire", "verify"):
        from logitbank.cache.files import read_json
        from logitbank.stages.continual.retire.retirement import unfinished_retirement

        raise unfinished_retirement(read_json(begun)["task"])


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        # Or Python ends by searching all that torch has imported for cycles, which takes a second.
        atexit.register(gc.freeze)
    log = logging.getLogger("logitbank")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="logitbank")
    except (LogitbankError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)


if __name__ == "__main__":
    main()
