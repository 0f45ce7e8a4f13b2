"""The one training loop, for students, adapters and grounding models. It saves and resumes."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from logitbank.cache.bank import UNFINISHED_VERSION
from logitbank.cache.errors import DamageError, LogitbankError
from logitbank.cache.files import publishing, read_sealed, require_checksum, write_sealed
from logitbank.cache.keys import file_digest
from logitbank.pipeline.runtime.device import seed_for, uses_gpu
from logitbank.pipeline.runtime.progress import progress
from logitbank.pipeline.runtime.tensors import save_tensors
from logitbank.pipeline.settings import FitSettings
from logitbank.pipeline.training.adam import Adam

# The learning rate's factor, from the step (counted from 0), the steps in an epoch and the epochs.
Schedule = Callable[[int, int, int], float]
Optimiser = torch.optim.Optimizer | Adam
WARM_UP = 0.01
ABOUT, TENSORS = "epoch.json", "epoch.safetensors"
SAVE_EVERY_SECONDS = 60.0
# Reading the loss waits for a GPU, so it is not read at each step.
SHOW_EVERY_SECONDS = 0.5
# A large model is saved less often, so that it writes no more than this on average.
SAVED_BYTES_A_SECOND = 4e6
log = logging.getLogger(__name__)


def constant(step: int, epoch_steps: int, epochs: int) -> float:
    return 1.0


def cosine(step: int, epoch_steps: int, epochs: int) -> float:
    """A factor that falls from one epoch to the next, and is level within each."""
    return (1 + math.cos(math.pi * (step // epoch_steps) / epochs)) / 2


def warm_cosine(step: int, epoch_steps: int, epochs: int) -> float:
    """A factor that rises over the first hundredth of the steps, and falls with every step."""
    steps = epoch_steps * epochs
    warmth = min(1, (step + 1) / math.ceil(WARM_UP * steps))
    return warmth * (1 + math.cos(math.pi * step / steps)) / 2


# By the name that `train.schedule` gives.
SCHEDULES: dict[str, Schedule] = {"cosine": cosine, "constant": constant}


@dataclass
class Snapshot:
    """A run's progress on disk: its weights, optimiser, state and random generators."""

    folder: Path
    model: torch.nn.Module
    optimiser: Optimiser
    state: dict[str, Tensor]
    curves: dict[str, Tensor] = field(default_factory=dict)
    _generators: dict[str, Tensor] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """About how many bytes it takes: the weights, Adam's two moments, and the state."""
        weights = sum(weight.nbytes for weight in self.model.parameters())
        return 3 * weights + sum(tensor.nbytes for tensor in (self.state | self.curves).values())

    def save(self, losses: list[float], trained_images: Sequence[str]) -> None:
        generators = {"cpu": torch.get_rng_state()}
        if uses_gpu():
            generators["cuda"] = torch.cuda.get_rng_state()
        groups = {"student": self.model.state_dict(), "method": self.state, "random": generators}
        groups["curves"] = self.curves
        tensors = {
            f"{group}/{name}": tensor.contiguous()
            for group, members in (groups | self.optimiser.state_dict()["state"]).items()
            for name, tensor in members.items()
        }
        with publishing(self.folder) as draft:
            draft.mkdir()
            save_tensors(tensors, draft / TENSORS)
            about = {"losses": losses, "held_images": trained_images}
            about["tensors"] = file_digest(draft / TENSORS)
            write_sealed(draft / ABOUT, about, UNFINISHED_VERSION)

    def restore(self, epoch_steps: int) -> list[float]:
        """Put back what was saved, and return the loss of each step so far."""
        if not self.folder.exists():
            return []
        try:
            about = read_sealed(self.folder / ABOUT, UNFINISHED_VERSION)
            require_checksum(self.folder / TENSORS, about["tensors"])
        except DamageError as problem:
            log.warning("Starting this run again: %s", problem.finding)
            return []
        groups: dict[str, dict[str, Tensor]] = {}
        device = str(next(self.model.parameters()).device)
        for path, tensor in load_file(self.folder / TENSORS, device).items():
            group, _, name = path.partition("/")
            groups.setdefault(group, {})[name] = tensor
        losses = about["losses"]
        # In format version 1, a student (the only model with a `head`) has one loss an epoch.
        if about["format_version"] == 1 and "head.weight" in groups["student"]:
            losses = [loss for loss in losses for _ in range(epoch_steps)]
        self.model.load_state_dict(groups.pop("student"))
        self.state.update(groups.pop("method", {}))
        self.curves.update(groups.pop("curves", {}))
        self._generators = groups.pop("random", {})
        moments = {int(parameter): members for parameter, members in groups.items()}
        self.optimiser.load_state_dict({**self.optimiser.state_dict(), "state": moments})
        log.info("Resuming after batch %d", len(losses))
        return losses

    def restore_generators(self) -> None:
        """Put back the generators of a run that stopped within an epoch. Draw its order first."""
        if "cpu" in self._generators:
            torch.set_rng_state(self._generators["cpu"].cpu())
        if "cuda" in self._generators and uses_gpu():
            torch.cuda.set_rng_state(self._generators["cuda"].cpu())


@dataclass(frozen=True, kw_only=True)
class Loop:
    """Epochs of gradient steps, which go on from a `Snapshot` after an interruption."""

    title: str
    model: nn.Module
    optimiser: Optimiser
    settings: FitSettings
    schedule: Schedule
    # With an epoch's or a step's number, these seed its random draws.
    epoch_seed: Sequence[object]
    step_seed: Sequence[object] | None = None
    largest_gradient: float | None = None
    # Gives the examples' positions for one epoch. By default, every order is as likely.
    order: Callable[[], Tensor] | None = None
    # The folder where progress is saved, and what is saved with the weights.
    unfinished: Path
    trained_images: Callable[[], Sequence[str]]
    state: dict[str, Tensor] = field(default_factory=dict)
    curves: dict[str, Tensor] = field(default_factory=dict)
    # Called with the epoch's number and the size of the batch.
    after_step: Callable[[int, int], None] = lambda epoch, size: None
    # Called with the loss of each epoch so far.
    after_epoch: Callable[[list[float]], None] = lambda losses: None

    def run(self, count: int, losses_of: Callable[[Tensor], Iterable[Tensor]]) -> list[float]:
        """Train on `count` examples, resuming any earlier attempt. Returns each epoch's loss.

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
        sizes = torch.tensor([len(batch) for batch in torch.arange(count).split(size)])
        state, shown = "", -math.inf

        def epoch_losses() -> list[float]:
            return ((losses.view(epochs, -1).cpu() * sizes).sum(1) / count).tolist()

        with progress(self.title, len(losses) - step, "batches", lambda: state) as done:
            for epoch in range(step // epoch_steps, epochs):
                seed_for(*self.epoch_seed, epoch)
                batches = (self.order() if self.order else torch.randperm(count)).split(size)
                if step % epoch_steps:
                    snapshot.restore_generators()
                for batch in batches[step % epoch_steps :]:
                    self._begin(step, epoch_steps)
                    losses[step] = train_step(self.optimiser, losses_of(batch), self._clip)
                    self.after_step(epoch, len(batch))
                    step += 1
                    if step % epoch_steps == 0:
                        self._require_finite(losses)
                        self.after_epoch(epoch_losses()[: epoch + 1])
                    if time.monotonic() - saved >= interval:
                        self._require_finite(losses)
                        snapshot.save(losses[:step].tolist(), self.trained_images())
                        saved = time.monotonic()
                    if time.monotonic() - shown >= SHOW_EVERY_SECONDS or step == len(losses):
                        recent, shown = losses[:step][-epoch_steps:].mean(), time.monotonic()
                        state = f"epoch {epoch + 1}/{epochs}, loss {recent:.3f}"
                    done(1)
        return epoch_losses()

    def _begin(self, step: int, epoch_steps: int) -> None:
        if self.step_seed:
            seed_for(*self.step_seed, step)
        share = self.schedule(step, epoch_steps, self.settings.epochs)
        for group in self.optimiser.param_groups:
            # A group may have a factor of its own, and reach it only after some steps.
            factor = group.get("factor", 1) * min(1, (step + 1) / group.get("warm_up", 1))
            group["lr"] = self.settings.rate * share * factor

    def _clip(self) -> None:
        if self.largest_gradient:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.largest_gradient, foreach=True)

    def _require_finite(self, losses: Tensor) -> None:
        if not losses.isfinite().all():
            raise LogitbankError(f"{self.title}: the loss is not finite. Lower the rate.")


def train_step(
    optimiser: Optimiser,
    parts: Iterable[Tensor],
    before_update: Callable[[], None] = lambda: None,
) -> Tensor:
    """Make one update by the gradient of the parts' sum, and return that sum."""
    optimiser.zero_grad()
    losses = []
    for part in parts:
        part.backward()
        losses.append(part.detach())
    before_update()
    optimiser.step()
    return torch.stack(losses).sum()
