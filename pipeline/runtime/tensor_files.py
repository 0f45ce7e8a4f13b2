"""Saving tensors."""

from collections import Counter
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from logitbank.cache.full_disk import write_failure


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """safetensors reports a full disk as an error of its own, which would show a traceback."""
    # It also refuses tensors with gaps, and two in one memory, as tied weights are.
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    apart = {
        name: (one.clone() if users[one.untyped_storage().data_ptr()] > 1 else one).contiguous()
        for name, one in tensors.items()
    }
    try:
        save_file(apart, path)
    except SafetensorError as error:
        raise write_failure(path, error) from None
