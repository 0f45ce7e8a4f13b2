"""Settings that belong to the whole process, which the Python API gives back as it found them."""

import ctypes
import logging
import os
import platform
import random
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from operator import attrgetter

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
# In `torch.backends`: each kind of operation that may round float32 to TF32 or bfloat16.
ROUNDING = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")

_is_borrowed = False
# Two threads would each put back what the other had set.
_one_at_a_time = threading.RLock()


def keep_freed_memory() -> None:
    """Make glibc keep freed memory, so that each new activation need not fault it in again.

    The setting can be neither read nor undone, so a borrowed process goes without it.
    """
    if platform.libc_ver()[0] == "glibc" and not _is_borrowed:
        set_option = ctypes.CDLL(None).mallopt
        set_option(M_MMAP_THRESHOLD, 2**25)
        set_option(M_TRIM_THRESHOLD, 2**28)


def use_exact_arithmetic() -> None:
    """Turn off every rounding of float32, such as TF32, so that a GPU's scores match a CPU's."""
    import torch

    # PyTorch has an older and a newer switch for each, and raises if they disagree.
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    for operation in attrgetter(*ROUNDING)(torch.backends):
        operation.fp32_precision = "ieee"
    # cuBLAS may otherwise add up the parts of a bfloat16 product in bfloat16.
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    # cuDNN builds a plan for each new shape of attention, and each token of a reply is one.
    torch.backends.cuda.enable_cudnn_sdp(False)


@contextmanager
def borrowed_process() -> Iterator[None]:
    """Compute in a caller's process as a command would, and leave its settings as they were."""
    global _is_borrowed
    with _one_at_a_time, _python_restored(), _plain_torch():
        before, _is_borrowed = _is_borrowed, True
        try:
            yield
        finally:
            _is_borrowed = before


@contextmanager
def _python_restored() -> Iterator[None]:
    """Restore what imports and Dask change: variables, `random`, warnings and loggers' levels."""
    environment, generator = dict(os.environ), random.getstate()
    with warnings.catch_warnings():
        # Its first import sets its logger's level, and that is the level to go back to.
        import transformers  # noqa: F401

        named = list(logging.root.manager.loggerDict.values())
        levels = {log: log.level for log in named if isinstance(log, logging.Logger)}
        try:
            yield
        finally:
            random.setstate(generator)
            for name in os.environ.keys() - environment.keys():
                del os.environ[name]
            os.environ.update(environment.items() - os.environ.items())
            for log, level in levels.items():
                if log.level != level:
                    log.setLevel(level)


@contextmanager
def _plain_torch() -> Iterator[None]:
    """Use PyTorch's default modes, as the caller's would move scores that the bank then keeps."""
    import torch

    with ExitStack() as stack:
        # A model draws its first weights on the CPU, before the saved ones replace them.
        # Training also seeds every GPU.
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(devices=gpus))
        stack.enter_context(_arithmetic_restored())
        use_exact_arithmetic()
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def _arithmetic_restored() -> Iterator[None]:
    import torch

    cublas, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    precisions = [(kind, kind.fp32_precision) for kind in attrgetter(*ROUNDING)(torch.backends)]
    sums = (
        cublas.allow_bf16_reduced_precision_reduction,
        cublas.allow_bf16_reduced_precision_reduction_split_k,
    )
    # The older switches cannot be read once the newer ones were used, and are then as they began.
    products, convolutions = "highest", True
    with suppress(RuntimeError):
        products = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        convolutions = cudnn.allow_tf32
    has_cudnn_attention = torch.backends.cuda.cudnn_sdp_enabled()
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(has_cudnn_attention)
        cublas.allow_bf16_reduced_precision_reduction = sums
        torch.set_float32_matmul_precision(products)
        cudnn.allow_tf32 = convolutions
        for kind, precision in precisions:
            # With "none" it goes on following its backend's setting, if that is where it came from.
            kind.fp32_precision = "none"
            if kind.fp32_precision != precision:
                kind.fp32_precision = precision
