import json
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Context, Option

from logitbank.pipeline import defaults
from logitbank.stages import options
from logitbank.stages.commands.cache_llm import teacher_pass
from logitbank.stages.commands.stages import refuse_options


def plan(
    context: Context,
    task: Annotated[
        Path | None, Argument(help="A task, to plan `cache-llm`. With none: this project.")
    ] = None,
    model: options.Teacher = None,
    labels: options.Labels = None,
    split: options.SplitName = "train",
    prompt: options.Prompt = defaults.PROMPT,
    precision: options.Precision = "float32",
    image_tokens: options.ImageTokens = None,
    fitted: options.Fitted = False,
    top: options.Top = None,
    candidates: options.Candidates = "all",
    trial: Annotated[bool, Option(help="Load each model and time a few rows.")] = True,
    bank: options.BankFolder = None,
    as_json: options.AsJson = False,
) -> None:
    """Say what is cached, what a run would score and train, and about how long that would take."""
    from logitbank.cache.bank import Bank
    from logitbank.pipeline.runtime.device import device_name
    from logitbank.pipeline.scoring.estimating import Planner
    from logitbank.pipeline.training.frozen_teachers import estimates

    device = device_name()
    if task and model:
        opened = Bank(bank)
        wanted = teacher_pass(
            task,
            model,
            labels,
            split,
            prompt,
            precision,
            opened,
            fitted,
            image_tokens,
            top,
            candidates,
        )
        items = list(estimates(Planner(opened, trial), "cache-llm", wanted))
    elif task:
        raise BadParameter("Give --model with a TASK.")
    else:
        from logitbank.stages.kinds import open_project
        from logitbank.stages.project.common_stages import plan_project

        refuse_options(context, "trial", "bank", "as_json")
        items = list(plan_project(open_project(bank=bank), trial))
    times = [item.seconds for item in items if item.seconds is not None]
    total = sum(times) if len(times) == len(items) else None
    if as_json:
        print(json.dumps({"stages": list(map(asdict, items)), "seconds": total, "device": device}))
        return
    for item in items:
        counts = f"{item.cached:,} {item.unit} cached, {item.to_do:,} to do"
        print(f"{item.stage:<26} {counts}{_about(item.seconds) if item.to_do else ''}")
    to_run = sum(bool(item.to_do) for item in items)
    print(f"{'In all':<26} {to_run} to run on {device}{_about(total)}")


def _about(seconds: float | None) -> str:
    return f", about {timedelta(seconds=max(1, round(seconds)))}" if seconds else ""
