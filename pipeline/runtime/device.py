"""Which device tensors live on, how they get there, and refusing a GPU that cannot be used."""

import logging
import os
import shutil
import subprocess
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import digest
from logitbank.pipeline.runtime.process import use_exact_arithmetic

LISTING = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
LISTING_SECONDS = 30
# The exit statuses of nvidia-smi that mean a GPU: success, and a driver updated while in use.
GPU_STATUSES = (0, 18)
REMEDY = (
    "If it is busy, free it or choose another. Restart the machine if its driver has been updated. "
    "Otherwise update the driver, or install a build of PyTorch that suits it, as pytorch.org "
    "shows: the builds for CUDA 12.6 run on drivers from 525 on, and on older GPUs such as the "
    'V100. To run on the CPU instead, set CUDA_VISIBLE_DEVICES="".'
)
_keeps_to_cpu = ContextVar("keeps_to_cpu", default=False)


@cache
def has_usable_gpu() -> bool:
    """Whether there is a GPU. It raises if one is unusable, as the CPU would take far longer."""
    # PyTorch's warnings would only repeat the error below.
    with warnings.catch_warnings(action="ignore"):
        if not (torch.cuda.is_available() or _listed_gpus()):
            return False
        try:
            # A build that has no code for a GPU offers it all the same, and fails at a kernel.
            torch.ones(1, device="cuda").add(1).item()
        except (AssertionError, RuntimeError) as error:
            cause = str(error).strip().splitlines()[0]
            raise LogitbankError(
                f"There is a GPU, but it cannot be used ({_listed_gpus() or 'not listed'}). "
                f"PyTorch {torch.__version__} says: {cause.rstrip('.')}. {REMEDY}"
            ) from None
    return True


def _listed_gpus() -> str:
    """What nvidia-smi prints, or nothing if it finds no GPU or the user has hidden them all."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles")
    if is_hidden or not shutil.which(LISTING[0]):
        return ""
    try:
        listed = subprocess.run(LISTING, capture_output=True, text=True, timeout=LISTING_SECONDS)
    except subprocess.TimeoutExpired:
        return "nvidia-smi does not answer"
    return listed.stdout.strip() if listed.returncode in GPU_STATUSES else ""


@contextmanager
def on_the_cpu(is_wanted: bool = True) -> Iterator[None]:
    """Make the CPU this thread's best device, and leave any GPU untouched."""
    token = _keeps_to_cpu.set(is_wanted)
    try:
        yield
    finally:
        _keeps_to_cpu.reset(token)


def uses_gpu() -> bool:
    return not _keeps_to_cpu.get() and has_usable_gpu()


def best_device() -> torch.device:
    if not uses_gpu():
        return torch.device("cpu")
    use_exact_arithmetic()
    return torch.device("cuda")


def device_name() -> str:
    """The best device in words, for the user."""
    if not uses_gpu():
        return "the CPU"
    memory = torch.cuda.mem_get_info()[1] / 2**30
    return f"the GPU {torch.cuda.get_device_name()} ({memory:.0f} GiB)"


def say_loaded(model: str) -> None:
    """Tell the user where a model runs, by the name that they gave it."""
    logging.getLogger(__name__).info("Loaded %s on %s", model, device_name())


def send(values: Any, device: torch.device) -> Tensor:
    """A tensor on the device. A GPU copies it from pinned memory while the host goes on."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def seed_for(*purpose: object) -> None:
    """Seed PyTorch from JSON values, so that a draw depends on them and on nothing before it."""
    torch.manual_seed(int(digest(purpose)[:15], 16))


def free_memory(device: torch.device) -> int:
    """The bytes that a GPU can still give. The driver counts PyTorch's cached blocks as taken."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def fits(size: int, device: torch.device) -> bool:
    """Whether this many bytes can stay on the device, with room for the work beside them."""
    return size <= (free_memory(device) // 2 if device.type == "cuda" else 2**30)


@contextmanager
def within_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise LogitbankError(f"The GPU has too little memory for this. {remedy}") from None


def seconds(work: Callable[[], object]) -> float:
    """The time that `work` takes, including the kernels that it queues on a GPU."""
    wait = torch.cuda.synchronize if uses_gpu() else lambda: None
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started
