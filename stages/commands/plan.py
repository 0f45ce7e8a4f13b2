import json
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from logitbank.pipeline import defaults
from logitbank.stages import options


def plan(
    task: Annotated[
        Path | None, Argument(help="A task, to plan `cache-llm`. With none: this project.")
    ] = None,
    model: options.Teacher = None,
    labels: options.Labels = None,
    split: options.SplitName = options.Split.train,
    prompt: options.Prompt = defaults.PROMPT,
    precision: options.Precision = "float32",
    trial: Annotated[bool, Option(help="Load each model and time a few rows.")] = True,
    bank: options.BankFolder = None,
    as_json: options.AsJson = False,
) -> None:
    """Say what is cached, what a run would score and train, and about how long that would take."""
    from logitbank.cache.bank import Bank
    from logitbank.pipeline.data.task import read_task, require_images
    from logitbank.pipeline.data.text import read_labels
    from logitbank.pipeline.scoring.estimating import Planner
    from logitbank.pipeline.teachers.vlm import VlmSpec

    if task and model:
        require_images(task, "There is nothing to score.")
        planner = Planner(opened := Bank(bank), trial)
        found, spec = read_task(task, opened), VlmSpec.find(model, prompt, precision, opened)
        answers = read_labels(labels) if labels else found.answers()
        items = [planner.scores("cache-llm", spec, found.split(split), answers)]
    elif task:
        raise BadParameter("Give --model with a TASK.")
    else:
        from logitbank.stages.planning import plan_here

        own = (prompt, precision, split) != (defaults.PROMPT, "float32", options.Split.train)
        options.refuse_without_task(model, labels, own)
        items = plan_here(bank, trial)
    times = [item.seconds for item in items if item.seconds is not None]
    total = sum(times) if len(times) == len(items) else None
    if as_json:
        print(json.dumps({"stages": list(map(asdict, items)), "seconds": total}))
        return
    for item in items:
        counts = f"{item.cached:,} {item.unit} cached, {item.to_do:,} to do"
        print(f"{item.stage:<26} {counts}{_about(item.seconds) if item.to_do else ''}")
    print(f"{'In all':<26} {sum(bool(item.to_do) for item in items)} to run{_about(total)}")


def _about(seconds: float | None) -> str:
    return f", about {timedelta(seconds=max(1, round(seconds)))}" if seconds else ""
