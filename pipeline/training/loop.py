"""The one training loop. Students, adapters and grounding models all run on it."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.runtime.device import seed_for
from logitbank.pipeline.runtime.progress import progress
from logitbank.pipeline.settings import FitSettings
from logitbank.pipeline.training.resuming import Snapshot
from logitbank.pipeline.training.schedules import Schedule

SAVE_EVERY_SECONDS = 60.0
# A large model is saved less often, so that it writes no more than this on average.
SAVED_BYTES_A_SECOND = 4e6


@dataclass(frozen=True, kw_only=True)
class Loop:
    title: str
    model: nn.Module
    optimiser: torch.optim.Optimizer
    settings: FitSettings
    schedule: Schedule
    # With an epoch's or a step's number, these seed its random draws.
    epoch_seed: Sequence[object]
    step_seed: Sequence[object] | None = None
    largest_gradient: float | None = None
    # The folder where progress is saved, and what is saved with the weights.
    unfinished: Path
    trained_images: Callable[[], Sequence[str]]
    state: dict[str, Tensor] = field(default_factory=dict)
    curves: dict[str, Tensor] = field(default_factory=dict)
    # Called with the epoch's number, the first also with the size of the batch.
    after_step: Callable[[int, int], None] = lambda epoch, size: None
    after_epoch: Callable[[int], None] = lambda epoch: None

    def run(self, count: int, losses_of: Callable[[Tensor], Iterable[Tensor]]) -> list[float]:
        """Train on `count` examples, from where the last attempt stopped, to each epoch's loss.

        `losses_of` takes a batch's positions, and gives its loss in parts that fit in memory.
        """
        size, epochs = self.settings.batch_size, self.settings.epochs
        epoch_steps = math.ceil(count / size)
        snapshot = Snapshot(self.unfinished, self.model, self.optimiser, self.state, self.curves)
        earlier = snapshot.restore(epoch_steps)
        # On the device, so that a GPU is not waited for at each step.
        losses = torch.zeros(epochs * epoch_steps, device=next(self.model.parameters()).device)
        losses[: len(earlier)] = torch.tensor(earlier)
        step, saved = len(earlier), time.monotonic()
        interval = max(SAVE_EVERY_SECONDS, snapshot.size / SAVED_BYTES_A_SECOND)
        with progress(self.title, len(losses) - step, "steps") as done:
            for epoch in range(step // epoch_steps, epochs):
                seed_for(*self.epoch_seed, epoch)
                batches = torch.randperm(count).split(size)
                if step % epoch_steps:
                    snapshot.restore_generators()
                for batch in batches[step % epoch_steps :]:
                    self._begin(step, epoch_steps)
                    losses[step] = train_step(self.optimiser, losses_of(batch), self._clip)
                    self.after_step(epoch, len(batch))
                    step += 1
                    if step % epoch_steps == 0:
                        self._require_finite(losses)
                        self.after_epoch(epoch)
                    if time.monotonic() - saved >= interval:
                        self._require_finite(losses)
                        snapshot.save(losses[:step].tolist(), self.trained_images())
                        saved = time.monotonic()
                    done(1)
        sizes = torch.tensor([len(batch) for batch in torch.arange(count).split(size)])
        return ((losses.view(epochs, -1).cpu() * sizes).sum(1) / count).tolist()

    def _begin(self, step: int, epoch_steps: int) -> None:
        if self.step_seed:
            seed_for(*self.step_seed, step)
        share = self.schedule(step, epoch_steps, self.settings.epochs)
        for group in self.optimiser.param_groups:
            group["lr"] = self.settings.rate * share

    def _clip(self) -> None:
        if self.largest_gradient:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.largest_gradient, foreach=True)

    def _require_finite(self, losses: Tensor) -> None:
        if not losses.isfinite().all():
            raise LogitbankError(f"The loss is not finite at {self.title}. Lower the rate.")


def train_step(
    optimiser: torch.optim.Optimizer,
    parts: Iterable[Tensor],
    before_update: Callable[[], None] = lambda: None,
) -> Tensor:
    """One update, down the gradient of the parts' sum, which is returned."""
    optimiser.zero_grad()
    losses = []
    for part in parts:
        part.backward()
        losses.append(part.detach())
    before_update()
    optimiser.step()
    return torch.stack(losses).sum()
