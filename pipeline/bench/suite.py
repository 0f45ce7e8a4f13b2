"""Running the benchmarks. As `python -m`, this needs no typer, zarr, DVC or network."""

import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import get_args

from logitbank.pipeline import defaults
from logitbank.pipeline.bench import scorers
from logitbank.pipeline.bench.timing import Figure, hardware
from logitbank.pipeline.bench.workload import Workload
from logitbank.pipeline.runtime.device import best_device

PARTS: tuple[defaults.Benchmark, ...] = get_args(defaults.Benchmark)
# These need a model of their own, bfloat16 instructions, or more than logitbank installs.
OPTIONAL = ("instructblip-mixed", "blip", "compiled", "encoders", "llama-cpp")
HEADER = "| What | Median (range) | Detail |\n|---|---|---|"
GPU_SCALE = 16


def benchmarks() -> dict[defaults.Benchmark, Callable[[Workload], Iterator[Figure]]]:
    """Each part's function. Most are imported late, as a bare GPU host lacks their libraries."""
    from logitbank.pipeline.bench import commands, encoders, epochs, peers, precisions, shortlists

    return {
        "instructblip": scorers.instructblip,
        "instructblip-mixed": scorers.instructblip_mixed,
        "decoder": scorers.decoder,
        "top": shortlists.top,
        "blip": shortlists.blip,
        "second-prompt": shortlists.second_prompt,
        "epochs": epochs.epochs,
        "commands": commands.commands,
        "precisions": precisions.precisions,
        "compiled": precisions.compiled,
        "encoders": encoders.encoders,
        "llama-cpp": peers.llama_cpp,
    }


def figures(
    parts: Sequence[defaults.Benchmark],
    size: str,
    rounds: int,
    answers: Sequence[str],
    decoder: str,
    offline: bool,
    task: Path | None = None,
    gguf: Path | None = None,
    encoder: str = defaults.ENCODER,
) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        named = task, gguf, encoder
        work = Workload(Path(folder), size, rounds, answers, decoder, offline, _scale(), *named)
        for part in parts:
            yield from benchmarks()[part](work)


def print_table(found: Iterator[Figure]) -> None:
    print(f"{hardware()}\n\n{HEADER}", flush=True)
    for figure in found:
        print(figure, flush=True)


def _scale() -> int:
    return GPU_SCALE if best_device().type == "cuda" else 1


if __name__ == "__main__":
    size = sys.argv[1] if len(sys.argv) > 1 else "true"
    with tempfile.TemporaryDirectory() as folder:
        work = Workload(Path(folder), size, 3, [], defaults.SMOLVLM, offline=True, scale=_scale())
        print_table(chain(scorers.instructblip(work), scorers.instructblip_mixed(work)))
