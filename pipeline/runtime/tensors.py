"""Saving tensors, and copying objects that hold them."""

from collections import Counter
from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.overrides import TorchFunctionMode

from logitbank.cache.files import write_failure

Copied = TypeVar("Copied")


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write a safetensors file. A full disk gives a message, and not the library's traceback."""
    # The library refuses tensors with gaps, and two in one memory, as tied weights are.
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    apart = {
        name: (one.clone() if users[one.untyped_storage().data_ptr()] > 1 else one).contiguous()
        for name, one in tensors.items()
    }
    try:
        save_file(apart, path)
    except SafetensorError as error:
        raise write_failure(path, error) from None


def detached_copy(original: Copied, shared: object) -> Copied:
    """A deep copy, which goes on using `shared` itself."""
    with _DetachedCopies():
        return deepcopy(original, {id(shared): shared})


class _DetachedCopies(TorchFunctionMode):
    """Lets `deepcopy` pass a tensor with a history, such as an activation that a hook has kept."""

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))
