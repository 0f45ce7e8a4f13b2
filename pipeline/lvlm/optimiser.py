"""How both stages of Surgical-LVLM set up the loop: AdamW, a warm-up and a cosine."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from logitbank.pipeline.lvlm.settings import AdamWSettings

if TYPE_CHECKING:
    from torch import Tensor, nn

LARGEST_GRADIENT = 1.0
# The scan's A and D. Biases and norms take no decay either.
UNDECAYED = ("a_log", "skip")


@dataclass(frozen=True)
class Fit:
    title: str
    settings: AdamWSettings
    seed: int
    unfinished: Path
    trained_images: Sequence[str]

    def run(
        self,
        parameters: Mapping[str, "nn.Parameter"],
        count: int,
        losses_of: Callable[[list[int]], Iterable["Tensor"]],
    ) -> dict[str, Any]:
        """Train as `Loop.run` does, and return the losses, the number of weights and the time."""
        import torch

        from logitbank.pipeline.training.loop import Loop, warm_cosine

        decayed = [n for n, p in parameters.items() if p.ndim > 1 and not n.endswith(UNDECAYED)]
        groups = [
            {
                "params": [parameters[n] for n in decayed],
                "weight_decay": self.settings.weight_decay,
            },
            {"params": [p for n, p in parameters.items() if n not in decayed], "weight_decay": 0.0},
        ]
        loop = Loop(
            title=self.title,
            model=torch.nn.ParameterList(parameters.values()),
            optimiser=torch.optim.AdamW(groups, fused=True),
            settings=self.settings,
            schedule=warm_cosine,
            epoch_seed=(self.seed, "order"),
            step_seed=(self.seed, "step"),
            largest_gradient=LARGEST_GRADIENT,
            unfinished=self.unfinished,
            trained_images=lambda: self.trained_images,
        )
        resumed, started = self.unfinished.exists(), time.monotonic()
        return {
            "losses": loop.run(count, lambda batch: losses_of(batch.tolist())),
            "parameters": sum(parameter.numel() for parameter in parameters.values()),
            "seconds": None if resumed else round(time.monotonic() - started, 1),
        }
