"""The state of a run after an epoch or step, so that an interrupted one goes on from there."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from logitbank.cache.errors import DamageError
from logitbank.cache.files import publishing, read_sealed, require_checksum, write_sealed
from logitbank.cache.keys import file_digest
from logitbank.pipeline.runtime.tensor_files import save_tensors

FORMAT_VERSION = 1
ABOUT, TENSORS = "epoch.json", "epoch.safetensors"
log = logging.getLogger(__name__)


def save(
    folder: Path,
    model: torch.nn.Module,
    optimiser: torch.optim.Optimizer,
    state: dict[str, Tensor],
    losses: list[float],
    held_images: Sequence[str],
) -> None:
    groups = {
        "student": model.state_dict(),
        "method": state,
        **optimiser.state_dict()["state"],
    }
    tensors = {
        f"{group}/{name}": tensor.contiguous()
        for group, members in groups.items()
        for name, tensor in members.items()
    }
    with publishing(folder) as draft:
        draft.mkdir()
        save_tensors(tensors, draft / TENSORS)
        about = {
            "losses": losses,
            "held_images": held_images,
            "tensors": file_digest(draft / TENSORS),
        }
        write_sealed(draft / ABOUT, about, FORMAT_VERSION)


def restore(
    folder: Path,
    model: torch.nn.Module,
    optimiser: torch.optim.Optimizer,
    state: dict[str, Tensor],
    unit: str = "epoch",
) -> list[float]:
    """Put back what `save` kept, and return the losses so far, one for each `unit`."""
    if not folder.exists():
        return []
    try:
        about = read_sealed(folder / ABOUT, FORMAT_VERSION)
        require_checksum(folder / TENSORS, about["tensors"])
    except DamageError as problem:
        log.warning("Starting this run again: %s", problem.finding)
        return []
    groups: dict[str, dict[str, Tensor]] = {}
    for path, tensor in load_file(folder / TENSORS, str(next(model.parameters()).device)).items():
        group, _, name = path.partition("/")
        groups.setdefault(group, {})[name] = tensor
    model.load_state_dict(groups.pop("student"))
    state.update(groups.pop("method", {}))
    moments = {int(parameter): members for parameter, members in groups.items()}
    optimiser.load_state_dict({**optimiser.state_dict(), "state": moments})
    log.info("Resuming after %s %d", unit, len(about["losses"]))
    return about["losses"]
