"""Interleaved timing, and the figures made from it."""

import platform
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from logitbank.pipeline.runtime.device import best_device, seconds
from logitbank.pipeline.runtime.kernels import packed, product, suits_onednn

Work = Callable[[], object]
PEAK_SHAPES = {
    "cpu": [(512, 768, 3072), (1024, 1024, 1024), (2048, 2048, 2048)],
    "cuda": [3 * (8192,)],
}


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


def peak_flops() -> float:
    """The best float32 rate of any kernel that we have, at the sizes that suit it best."""
    device, best = best_device(), 0.0
    for rows, inner, outer in PEAK_SHAPES[device.type]:
        inputs = torch.randn(rows, inner, device=device)
        weight = torch.randn(outer, inner, device=device)
        kernels = [partial(linear, inputs, weight)]
        if suits_onednn(weight):
            kernels.append(partial(product, inputs, packed(weight)))
        quickest = min(seconds(kernel) for kernel in kernels for _ in range(4))
        best = max(best, 2 * rows * inner * outer / quickest)
    return best


class Products(TorchFunctionMode):
    """The arithmetic of matrix products, and on a CPU their time. Fused attention is apart."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = self.seconds = self.attention_seconds = 0.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        started = time.perf_counter()
        result = func(*args, **kwargs or {})
        name, spent = getattr(func, "__name__", ""), time.perf_counter() - started
        if name in ("linear", "_linear_pointwise"):
            self.flops += 2 * result.numel() * args[0].shape[-1]
            self.seconds += spent
        elif name == "scaled_dot_product_attention":
            self.attention_seconds += spent
        return result
