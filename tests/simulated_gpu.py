"""A GPU that is not there. Tensors that are sent to it keep their values, and are only marked.

It refuses what a real one would: operands on two devices, `.numpy()`, CPU-only operators,
and under strict determinism, adaptive pooling that needs a gradient.
It cannot show a GPU's rounding, memory or speed. It does not see into a backward pass.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
import torch._dynamo  # whose first import would fail while `torch.cuda` has stand-ins
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import _allowed_determinism_checks_to_fns as DETERMINISM_CHECKS

from logitbank.pipeline.runtime.device import has_usable_gpu

GPU, NAME, MEMORY = torch.device("cuda:0"), "Simulated", 2**33
DEVICE_OF = {Tensor.device: GPU, Tensor.is_cuda: True, Tensor.is_cpu: False}
ON_THE_HOST = {"numpy", "__array__", "pin_memory"}
# These take their other operands from either device.
ACROSS_DEVICES = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "is_same_size"}
INDEXING = {"__getitem__", "__setitem__"}
CONVERTING = {"as_tensor", "asarray", "tensor"}
NOT_REPEATABLE = {"adaptive_avg_pool2d", "adaptive_max_pool2d"}


def _is_strict():
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled() and not only_warns


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _is_marked(tensor):
    return getattr(_storage(tensor), "is_on_gpu", False)


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _marked(result):
    for tensor in _tensors(result):
        _storage(tensor).is_on_gpu = True
    return result


class SimulatedGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.operations = self.bytes_sent = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            if _is_marked(args[0]) and function.__self__ in DEVICE_OF:
                return DEVICE_OF[function.__self__]
            return _marked(function(*args)) if _is_marked(args[0]) else function(*args)
        if name == "_parse_to":
            return function(*args, **kwargs)
        if name in ("to", "cuda", "cpu", "type_as"):
            return self._to(name, *args, **kwargs)
        kwargs.pop("pin_memory", None)
        tensors = _tensors(args, kwargs)
        on_gpu = any(map(_is_marked, tensors))
        if kwargs.get("device") is not None:
            on_gpu = torch.device(kwargs["device"]).type == "cuda"
            result = function(*args, **kwargs | ({"device": "cpu"} if on_gpu else {}))
            # It may share its memory with the tensor or the array that it was made from.
            stays = tensors and _is_marked(tensors[0]) == on_gpu
            result = result.clone() if name in CONVERTING and not stays else result
            return _marked(result) if on_gpu else result
        if name == "pin_memory" and not on_gpu:
            return args[0].clone()
        if not on_gpu or name in ACROSS_DEVICES:
            return function(*args, **kwargs)
        self._require_runnable(function, name, args, tensors)
        self.operations += 1
        if dtype := kwargs.pop("out_dtype", None):
            # Only a GPU has this product, whose result is wider than its operands.
            args = [operand.to(dtype) for operand in args]
        return _marked(function(*args, **kwargs))

    def _to(self, name, tensor, *args, **kwargs):
        if name in ("cuda", "cpu"):
            args, kwargs = (name,), {}
        copies = kwargs.pop("copy", False)
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if device and device.type == "meta":
            return tensor.to(device, dtype)
        on_gpu = device.type == "cuda" if device else _is_marked(tensor)
        on_gpu = _is_marked(args[0]) if args and isinstance(args[0], Tensor) else on_gpu
        moves = on_gpu != _is_marked(tensor)
        result = tensor.to(dtype or tensor.dtype, copy=copies or moves)
        self.bytes_sent += result.nbytes * (moves and on_gpu)
        return _marked(result) if on_gpu else result

    def _require_runnable(self, function, name, args, tensors):
        if name in ON_THE_HOST:
            raise TypeError(f"{name} needs a tensor on the CPU")
        if "mkldnn" in str(function):
            raise NotImplementedError(f"{function} runs only on the CPU")
        if name == "_int_mm" and (len(args[0]) <= 16 or any(n % 8 for n in args[1].shape)):
            raise RuntimeError("cuBLAS takes no such shapes")
        if name in NOT_REPEATABLE and args[0].requires_grad and _is_strict():
            raise RuntimeError(f"{name}'s backward does not have a deterministic implementation")
        if name in INDEXING and _is_marked(args[0]):
            # The indices of a GPU's tensor may be on the host, and what is set is copied over.
            return
        is_in_place = (name.endswith("_") and not name.endswith("__")) or name == "__setitem__"
        strays = [
            t for t in tensors if not _is_marked(t) and (t.ndim or (is_in_place and t is args[0]))
        ]
        if strays:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")


@contextmanager
def simulated_gpu():
    stand_ins = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda *_: NAME,
        "get_device_capability": lambda *_: (8, 0),
        "is_bf16_supported": lambda *_, **__: True,
        "mem_get_info": lambda *_: (MEMORY, MEMORY),
        **dict.fromkeys(("memory_reserved", "memory_allocated"), lambda *_: 0),
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "is_current_stream_capturing": lambda: False,
        "device": lambda *_: nullcontext(),
        **dict.fromkeys(("synchronize", "empty_cache", "set_rng_state"), lambda *_: None),
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **stand_ins))
        # A layer that the backward pass runs again is not marked, and would seem to have moved.
        stack.enter_context(
            mock.patch.dict(DETERMINISM_CHECKS, default=lambda tensor: tensor.shape)
        )
        stack.callback(has_usable_gpu.cache_clear)
        has_usable_gpu.cache_clear()
        yield stack.enter_context(SimulatedGpu())
