"""The commands that estimate and measure speed."""

import json
import textwrap
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Context, Option

from logitbank.pipeline import defaults
from logitbank.stages import options
from logitbank.stages.commands.stages import pass_of_options, refuse_options
from logitbank.stages.options import AsJson


def plan(
    context: Context,
    task: Annotated[
        Path | None, Argument(help="A task, to plan `cache-llm`. With none: this project.")
    ] = None,
    model: options.Teacher = None,
    labels: options.Labels = None,
    split: options.SplitName = "train",
    prompt: options.Prompt = None,
    precision: options.Precision = "float32",
    image_tokens: options.ImageTokens = None,
    fitted: options.Fitted = False,
    top: options.Top = None,
    candidates: options.Candidates = "all",
    trial: Annotated[
        bool, Option(help="Load each model, and time and try it on some rows.")
    ] = True,
    bank: options.BankFolder = None,
    as_json: options.AsJson = False,
) -> None:
    """Say what is cached, how long the rest of a run would take, and how good each teacher is."""
    from logitbank.cache.bank import Bank
    from logitbank.pipeline.data.text import counted
    from logitbank.pipeline.runtime.device import device_name
    from logitbank.pipeline.scoring.estimate import Planner
    from logitbank.pipeline.step.teacher_trial import TeacherTrial
    from logitbank.pipeline.step.teachers import estimates

    device = device_name()
    if task and model:
        opened = Bank(bank)
        wanted = pass_of_options(context, task, opened)
        items = list(estimates(Planner(opened, trial), "cache-llm", TeacherTrial(wanted)))
    elif task:
        raise BadParameter("Give --model with a TASK.")
    else:
        from logitbank.stages.kinds import open_project
        from logitbank.stages.project.common_stages import plan_project

        refuse_options(context, "trial", "bank", "as_json")
        items = list(plan_project(open_project(bank=bank), trial))
    times = [item.seconds for item in items if item.seconds is not None]
    total = sum(times) if len(times) == len(items) else None
    size = sum(item.bytes or 0 for item in items) if total is not None else None
    if as_json:
        sums = {"seconds": total, "bytes": size, "device": device}
        print(json.dumps({"stages": list(map(asdict, items)), **sums}))
        return
    for item in items:
        counts = f"{counted(item.cached, item.unit.removesuffix('s'))} cached, {item.to_do:,} to do"
        costs = _about(item.seconds, item.bytes) if item.to_do else ""
        print(f"{item.stage:<26} {counts}{costs}")
        for tried in item.trials:
            print(textwrap.indent(str(tried), "  "))
    to_run = sum(bool(item.to_do) for item in items)
    print(f"{'In all':<26} {to_run} to run on {device}{_about(total, size)}")


def _about(seconds: float | None, size: int | None) -> str:
    from rich.filesize import decimal

    time = f", about {timedelta(seconds=max(1, round(seconds)))}" if seconds else ""
    return f"{time}, {decimal(size)}" if size else time


def bench(
    parts: Annotated[
        list[defaults.Benchmark] | None,
        Argument(show_default="all that need nothing more"),
    ] = None,
    size: Annotated[
        defaults.BenchmarkSize, Option(help="Of InstructBLIP. true needs 20 GB of memory.")
    ] = "mid",
    rounds: Annotated[int, Option(min=1)] = 3,
    labels: Annotated[
        Path | None, Option(help="The longer list of answers.", show_default="76 made-up ones")
    ] = None,
    model: Annotated[str, Option(help="The decoder-only model.")] = defaults.SMOLVLM,
    offline: Annotated[
        bool, Option("--offline", help="Give the mid size a random T5, not flan-t5-base.")
    ] = False,
    task: Annotated[
        Path | None,
        Option(help="For top, blip and llama-cpp: the task to take rows from.", exists=True),
    ] = None,
    gguf: Annotated[
        Path | None, Option(help="For llama-cpp: the folder with the model's .gguf files.")
    ] = None,
    encoder: Annotated[str, Option(help="For encoders.")] = defaults.ENCODER,
    as_json: AsJson = False,
) -> None:
    """Measure the scorers, the training and the commands against their rivals, on this machine."""
    from logitbank.pipeline.bench import suite
    from logitbank.pipeline.bench.timing import hardware
    from logitbank.pipeline.data.text import read_labels

    chosen = parts or [part for part in suite.PARTS if part not in suite.OPTIONAL]
    answers = read_labels(labels) if labels else []
    found = suite.figures(chosen, size, rounds, answers, model, offline, task, gguf, encoder)
    if as_json:
        records = [asdict(figure) | {"median": figure.median} for figure in found]
        print(json.dumps({"hardware": hardware(), "figures": records}))
    else:
        suite.print_table(found)
