"""Whether there is a GPU to use. One that is there but cannot be used stops the run."""

import os
import shutil
import subprocess
import warnings
from functools import cache

import torch

from logitbank.cache.errors import LogitbankError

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
