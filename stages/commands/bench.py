import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from logitbank.pipeline import defaults
from logitbank.stages.options import AsJson


def bench(
    parts: Annotated[
        list[defaults.Benchmark] | None, Argument(show_default="all but compiled and llama-cpp")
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
        Path | None, Option(help="For top: search this task's rows and answers.", exists=True)
    ] = None,
    gguf: Annotated[
        Path | None, Option(help="For llama-cpp: the folder with the model's two .gguf files.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure the scorers, the training and the commands against their rivals, on this machine."""
    from logitbank.pipeline.bench import suite
    from logitbank.pipeline.bench.timing import hardware
    from logitbank.pipeline.data.text import read_labels

    chosen = parts or [part for part in suite.PARTS if part not in suite.OPTIONAL]
    answers = read_labels(labels) if labels else []
    found = suite.figures(chosen, size, rounds, answers, model, offline, task, gguf)
    if as_json:
        records = [asdict(figure) | {"median": figure.median} for figure in found]
        print(json.dumps({"hardware": hardware(), "figures": records}))
    else:
        suite.print_table(found)
