"""The training loop of both stages: AdamW, a warm-up and a cosine, resumable at any step."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.lvlm.settings import FitSettings
from logitbank.pipeline.runtime.device import seed_for
from logitbank.pipeline.runtime.progress import progress
from logitbank.pipeline.training import resuming

SAVE_EVERY_SECONDS = 60.0
WARM_UP = 0.01
LARGEST_GRADIENT = 1.0
# The scan's A and D. Biases and norms take no decay either.
UNDECAYED = ("a_log", "skip")


@dataclass(frozen=True)
class Fit:
    title: str
    settings: FitSettings
    seed: int
    unfinished: Path
    held_images: Sequence[str]

    def run(
        self,
        parameters: Mapping[str, nn.Parameter],
        count: int,
        losses_of: Callable[[list[int]], Iterable[Tensor]],
    ) -> list[float]:
        """Each epoch's mean loss. `losses_of` gives a batch's loss in parts that fit in memory."""
        trained, optimiser = nn.ParameterList(parameters.values()), self._optimiser(parameters)
        size, epochs = self.settings.batch_size, self.settings.epochs
        batches, saved = math.ceil(count / size), time.monotonic()
        losses = resuming.restore(self.unfinished, trained, optimiser, {}, "step")
        with progress(self.title, epochs * batches - len(losses), "steps") as done:
            for step in range(len(losses), epochs * batches):
                # Seeded by the epoch and step, so a resumed run draws what an unbroken one would.
                seed_for(self.seed, "order", step // batches)
                batch = torch.randperm(count).split(size)[step % batches].tolist()
                seed_for(self.seed, "step", step)
                for group in optimiser.param_groups:
                    group["lr"] = self.settings.rate * rate_share(step, epochs * batches)
                losses.append(self._step(trained, optimiser, losses_of(batch)))
                if time.monotonic() - saved >= SAVE_EVERY_SECONDS:
                    resuming.save(self.unfinished, trained, optimiser, {}, losses, self.held_images)
                    saved = time.monotonic()
                done(1)
        return torch.tensor(losses).view(epochs, batches).mean(1).tolist()

    def _optimiser(self, parameters: Mapping[str, nn.Parameter]) -> torch.optim.Optimizer:
        decays = {
            name: p.ndim > 1 and not name.endswith(UNDECAYED) for name, p in parameters.items()
        }
        groups = [
            {
                "params": [p for name, p in parameters.items() if decays[name] == decayed],
                "weight_decay": self.settings.weight_decay * decayed,
            }
            for decayed in (True, False)
        ]
        return torch.optim.AdamW(groups, fused=True)

    def _step(
        self, trained: nn.Module, optimiser: torch.optim.Optimizer, parts: Iterable[Tensor]
    ) -> float:
        optimiser.zero_grad()
        total = 0.0
        for part in parts:
            part.backward()
            total += part.item()
        if not math.isfinite(total):
            raise LogitbankError(f"The loss of {self.title} is not finite. Lower the rate.")
        nn.utils.clip_grad_norm_(trained.parameters(), LARGEST_GRADIENT, foreach=True)
        optimiser.step()
        return total


def rate_share(step: int, steps: int) -> float:
    warm = math.ceil(WARM_UP * steps)
    return min(1, (step + 1) / warm) * (1 + math.cos(math.pi * step / steps)) / 2
