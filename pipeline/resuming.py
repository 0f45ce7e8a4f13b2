"""The state of a run after its last whole epoch, so that an interrupted one goes on from there."""

import logging
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from logitbank.cache.errors import DamageError
from logitbank.cache.files import publishing, read_sealed, require_checksum, write_sealed
from logitbank.cache.keys import file_digest
from logitbank.pipeline.methods.base import Method

FORMAT_VERSION = 1
ABOUT, TENSORS = "epoch.json", "epoch.safetensors"
log = logging.getLogger(__name__)


def save(
    folder: Path,
    student: torch.nn.Module,
    optimiser: torch.optim.Optimizer,
    method: Method,
    losses: list[float],
) -> None:
    groups = {
        "student": student.state_dict(),
        "method": method.state,
        **optimiser.state_dict()["state"],
    }
    tensors = {
        f"{group}/{name}": tensor.contiguous()
        for group, members in groups.items()
        for name, tensor in members.items()
    }
    with publishing(folder) as draft:
        draft.mkdir()
        save_file(tensors, draft / TENSORS)
        about = {
            "losses": losses,
            "held_images": method.held_images(),
            "tensors": file_digest(draft / TENSORS),
        }
        write_sealed(draft / ABOUT, about, FORMAT_VERSION)


def restore(
    folder: Path,
    student: torch.nn.Module,
    optimiser: torch.optim.Optimizer,
    state: dict[str, Tensor],
) -> list[float]:
    """Put back what `save` kept, and return the losses of the epochs done."""
    if not folder.exists():
        return []
    try:
        about = read_sealed(folder / ABOUT, FORMAT_VERSION)
        require_checksum(folder / TENSORS, about["tensors"])
    except DamageError as problem:
        log.warning("Starting this run again: %s", problem.finding)
        return []
    groups: dict[str, dict[str, Tensor]] = {}
    for path, tensor in load_file(folder / TENSORS, str(next(student.parameters()).device)).items():
        group, _, name = path.partition("/")
        groups.setdefault(group, {})[name] = tensor
    student.load_state_dict(groups.pop("student"))
    state.update(groups.pop("method", {}))
    moments = {int(parameter): members for parameter, members in groups.items()}
    optimiser.load_state_dict({**optimiser.state_dict(), "state": moments})
    log.info("Resuming after epoch %d", len(about["losses"]))
    return about["losses"]
