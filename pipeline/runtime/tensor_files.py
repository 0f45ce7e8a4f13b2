"""Saving tensors."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from logitbank.cache.full_disk import write_failure


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """safetensors reports a full disk as an error of its own, which would show a traceback."""
    try:
        save_file(tensors, path)
    except SafetensorError as error:
        raise write_failure(path, error) from None
