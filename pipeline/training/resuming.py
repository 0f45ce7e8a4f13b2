"""A run's state between two steps, so that an interrupted one goes on as if it had not been."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from logitbank.cache.bank import UNFINISHED_VERSION
from logitbank.cache.errors import DamageError
from logitbank.cache.files import publishing, read_sealed, require_checksum, write_sealed
from logitbank.cache.keys import file_digest
from logitbank.pipeline.runtime.tensor_files import save_tensors

ABOUT, TENSORS = "epoch.json", "epoch.safetensors"
log = logging.getLogger(__name__)


@dataclass
class Snapshot:
    folder: Path
    model: torch.nn.Module
    optimiser: torch.optim.Optimizer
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
        if torch.cuda.is_available():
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
        # Format version 1 has one loss an epoch for a student, which is what has a `head`.
        if about["format_version"] == 1 and "head.weight" in groups["student"]:
            losses = [loss for loss in losses for _ in range(epoch_steps)]
        self.model.load_state_dict(groups.pop("student"))
        self.state.update(groups.pop("method", {}))
        self.curves.update(groups.pop("curves", {}))
        self._generators = groups.pop("random", {})
        moments = {int(parameter): members for parameter, members in groups.items()}
        self.optimiser.load_state_dict({**self.optimiser.state_dict(), "state": moments})
        log.info("Resuming after step %d", len(losses))
        return losses

    def restore_generators(self) -> None:
        """For a run that stopped within an epoch, once that epoch's order is drawn again."""
        if "cpu" in self._generators:
            torch.set_rng_state(self._generators["cpu"].cpu())
        if "cuda" in self._generators and torch.cuda.is_available():
            torch.cuda.set_rng_state(self._generators["cuda"].cpu())
