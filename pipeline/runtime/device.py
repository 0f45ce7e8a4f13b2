"""Which device tensors live on, how they get there, and refusing a GPU that cannot be used."""

import os
import shutil
import subprocess
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import digest
from logitbank.pipeline.runtime.process import use_exact_arithmetic

LISTING = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
LISTING_SECONDS = 30
# The first driver of each major release of CUDA.
DRIVERS = {"12": 525, "13": 580}
OTHER_BUILD = (
    "install a build of PyTorch that suits it, as pytorch.org shows. The builds for CUDA 12.6 "
    "run on drivers from 525 on, and on older GPUs such as the V100"
)


@cache
def has_usable_gpu() -> bool:
    # Its warnings say what the errors below do.
    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.is_available():
            _require_kernels()
            return True
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles")
    if is_hidden or not (listed := _listed_gpu()):
        return False
    name, _, driver = listed.rpartition(", ")
    if not torch.version.cuda:
        raise _unusable(
            name, f"PyTorch {torch.__version__} is built for CPUs", f"To use it, {OTHER_BUILD}"
        )
    needed = DRIVERS.get(torch.version.cuda.partition(".")[0], 0)
    if int(driver.partition(".")[0]) < needed:
        cause = f"its driver is {driver}, and PyTorch's CUDA {torch.version.cuda} needs {needed}"
        raise _unusable(name, cause, f"Update the driver, or {OTHER_BUILD}")
    raise _unusable(name, "PyTorch cannot reach it", "Check CUDA_VISIBLE_DEVICES and the driver")


def _require_kernels() -> None:
    """A build that has no code for a GPU lists it all the same, and fails at the first kernel."""
    try:
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[0]
        remedy = (
            f"To use it, {OTHER_BUILD}" if "kernel image" in cause else "Free it, or choose another"
        )
        raise _unusable(torch.cuda.get_device_name(), cause, remedy) from None


def _listed_gpu() -> str:
    """The first one's name and driver. A cluster's login node has the program, and no GPU."""
    if not shutil.which(LISTING[0]):
        return ""
    try:
        listed = subprocess.run(LISTING, capture_output=True, text=True, timeout=LISTING_SECONDS)
    except subprocess.TimeoutExpired:
        raise _unusable("this GPU", "nvidia-smi does not answer", "Restart the machine") from None
    if "version mismatch" in listed.stdout:
        raise _unusable("this GPU", "its driver was updated while in use", "Restart the machine")
    return "" if listed.returncode else listed.stdout.strip().partition("\n")[0]


def _unusable(name: str, cause: str, remedy: str) -> LogitbankError:
    return LogitbankError(
        f"There is a GPU, but it cannot be used. For {name}: {cause}. {remedy}. "
        'To run on the CPU instead, set CUDA_VISIBLE_DEVICES="".'
    )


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
