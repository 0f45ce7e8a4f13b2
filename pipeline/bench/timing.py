"""Interleaved timing, and the figures made from it."""

import platform
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch

from logitbank.pipeline.runtime.device import best_device, seconds

Work = Callable[[], object]


@dataclass(frozen=True)
class Figure:
    name: str
    values: Sequence[float]  # one for each round
    unit: str
    note: str = ""

    @property
    def median(self) -> float:
        return median(self.values)

    def __str__(self) -> str:
        # Three significant digits, with thousands written out.
        low, middle, high = (f"{float(f'{of(self.values):.3g}'):,g}" for of in (min, median, max))
        spread = f" ({low} to {high})" if len(self.values) > 1 else ""
        return f"| {self.name} | {middle}{self.unit}{spread} | {self.note} |"


def hardware() -> str:
    if best_device().type == "cuda":
        return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    processor = named[1] if named else platform.processor() or platform.machine()
    return f"{processor}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}"


def interleaved(rounds: int, *works: Work) -> list[list[float]]:
    """Each work's seconds in each round. They take turns, so a slow minute slows them all."""
    times = [[seconds(work) for work in works] for _ in range(rounds)]
    return [list(of_work) for of_work in zip(*times, strict=True)]


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    return [one / other for one, other in zip(above, below, strict=True)]
