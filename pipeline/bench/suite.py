"""Running the benchmarks. As `python -m`, this needs no typer, zarr, DVC or network."""

import importlib
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from logitbank.pipeline import defaults
from logitbank.pipeline.bench.timing import Figure, hardware
from logitbank.pipeline.bench.workload import Workload
from logitbank.pipeline.runtime.device import best_device

# Each part is the function of its name in this module, which is imported only when it is run.
PARTS: dict[defaults.Benchmark, str] = {
    "instructblip": "scorers",
    "decoder": "scorers",
    "top": "shortlists",
    "second-prompt": "shortlists",
    "epochs": "epochs",
    "commands": "commands",
    "precisions": "precisions",
    "compiled": "precisions",
    "llama-cpp": "peers",
}
# These need more than logitbank installs.
OPTIONAL = ("compiled", "llama-cpp")
HEADER = "| What | Median (range) | Detail |\n|---|---|---|"
GPU_SCALE = 16


def figures(
    parts: Sequence[defaults.Benchmark],
    size: str,
    rounds: int,
    answers: Sequence[str],
    decoder: str,
    offline: bool,
    task: Path | None = None,
    gguf: Path | None = None,
) -> Iterator[Figure]:
    scale = GPU_SCALE if best_device().type == "cuda" else 1
    with tempfile.TemporaryDirectory() as folder:
        work = Workload(Path(folder), size, rounds, answers, decoder, offline, scale, task, gguf)
        for part in parts:
            module = importlib.import_module(f"{__package__}.{PARTS[part]}")
            yield from getattr(module, part.replace("-", "_"))(work)


def print_table(found: Iterator[Figure]) -> None:
    print(f"{hardware()}\n\n{HEADER}", flush=True)
    for figure in found:
        print(figure, flush=True)


if __name__ == "__main__":
    size = sys.argv[1] if len(sys.argv) > 1 else "true"
    print_table(figures(["instructblip"], size, 3, [], defaults.SMOLVLM, offline=True))
