"""Running a project's stage. The commands here are stages and nothing else."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from typer import BadParameter, Context

from logitbank.stages.options import BankFolder, Scheduler, Step, WorkerCount

if TYPE_CHECKING:
    from logitbank.pipeline.runtime.workers import Workers

# What a stage takes from the command line. All its other settings are in params.yaml.
STAGE_OPTIONS = ("step", "bank", "workers", "scheduler")


def run_stage(context: Context, *also: str) -> None:
    """Run the stage that has this command's name. It may take the options in `also` too."""
    from logitbank.stages.kinds import open_project

    refuse_options(context, *STAGE_OPTIONS, *also)
    step, bank, count, scheduler = map(context.params.get, STAGE_OPTIONS)
    project = open_project(
        bank=Path(bank) if bank else None, workers=given_workers(count, scheduler)
    )
    stage = project.stage(str(context.info_name), step)
    stage.run()
    if context.params.get("as_json"):
        for hits in stage.hits:
            print(json.dumps(asdict(hits)))


def given_workers(count: int | None, scheduler: str | None) -> "Workers | None":
    """With neither option, a project has those of its params.yaml."""
    from logitbank.pipeline.runtime.workers import Workers

    return Workers(count or 1, scheduler) if count or scheduler else None


def refuse_options(context: Context, *allowed: str) -> None:
    """In a project the settings come from params.yaml, so any other option would be ignored."""
    names = [
        option.opts[0]
        for option in context.command.params
        if option.name not in allowed
        and context.params[str(option.name)] not in (option.default, (), [])
    ]
    if names:
        other_way = "" if context.params.get("step") else " Give a TASK to run it by itself."
        raise BadParameter(
            f"This reads params.yaml, so leave out {' and '.join(names)}.{other_way}"
        )


def draw_demo() -> None:
    """Draw the demo's three synthetic tasks into data/demo."""
    from logitbank.stages.project.common_stages import DrawDemo

    DrawDemo().run()


def survey(context: Context, bank: BankFolder = None) -> None:
    """Check params.yaml, every task and the models, and note what has changed. Always runs."""
    run_stage(context)


def cache_transfer(
    context: Context,
    step: Step,
    workers: WorkerCount = None,
    scheduler: Scheduler = None,
    bank: BankFolder = None,
) -> None:
    """Pair a step's frames with its questions, and have the transfer teachers score the pairs."""
    run_stage(context)


def weights(context: Context, step: Step) -> None:
    """Work out the weight of each teacher, from the stores and the answer counts."""
    run_stage(context)


def train_student(
    context: Context,
    step: Step,
    workers: WorkerCount = None,
    scheduler: Scheduler = None,
    bank: BankFolder = None,
) -> None:
    """Train every method and seed on a step's task, from cached features and logits."""
    run_stage(context)


def evaluate(context: Context, step: Step) -> None:
    """Score a step's students on the held-out rows of every task so far."""
    run_stage(context)


def cache_replies(
    context: Context,
    workers: WorkerCount = None,
    scheduler: Scheduler = None,
    bank: BankFolder = None,
) -> None:
    """In an `lvlm` project: ask each model every question, once."""
    run_stage(context)


def report(context: Context, bank: BankFolder = None) -> None:
    """Write the tables, metrics, plots and report.html into results/, and print the table."""
    run_stage(context)
