"""Where tensors live, and how they get there."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import digest
from logitbank.pipeline.runtime.gpu import has_usable_gpu
from logitbank.pipeline.runtime.process import use_exact_arithmetic


def best_device() -> torch.device:
    if not has_usable_gpu():
        return torch.device("cpu")
    use_exact_arithmetic()
    return torch.device("cuda")


def device_name() -> str:
    """Of the best device, for the user."""
    if not has_usable_gpu():
        return "the CPU"
    memory = torch.cuda.mem_get_info()[1] / 2**30
    return f"the GPU {torch.cuda.get_device_name()} ({memory:.0f} GiB)"


def send(values: Any, device: torch.device) -> Tensor:
    """A tensor on the device. A GPU copies it from pinned memory while the host goes on."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def seed_for(*purpose: object) -> None:
    """Seed PyTorch from JSON values, so that a draw depends on them and on nothing before it."""
    torch.manual_seed(int(digest(purpose)[:15], 16))


def fits(size: int, device: torch.device) -> bool:
    """Whether this many bytes can stay on the device, with room for the work beside them."""
    return size <= (torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else 2**30)


@contextmanager
def within_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise LogitbankError(f"The GPU has too little memory for this. {remedy}") from None


def seconds(work: Callable[[], object]) -> float:
    """How long it takes, with all that it leaves a GPU to do."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started
