"""All that a Python object's results can depend on: its weights, settings, code and files.

It is for objects of the user's own, which have no version and may have no file. Where in doubt it
takes in too much, which costs a second pass, and never too little, which would be stale.
"""

import functools
import gc
import inspect
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from logitbank.cache.digests import FileDigests
from logitbank.cache.keys import bytes_digest, digest
from logitbank.pipeline.runtime.model_folder import CONFIG

State = Any  # JSON
INSTALLED = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")]
PRIMITIVES = (bool, int, float, complex, type(None), type(...), torch.dtype, np.dtype, np.generic)
# What says where or how a thing is run or is called, and not what it gives.
IGNORED = {"training", "__module__", "__qualname__", "__doc__", "__firstlineno__", "_abc_impl"}


def without_volatile(first: State, second: State) -> State:
    """What two states of one object share, which leaves out what a call changes, like a count."""
    if isinstance(first, dict) and isinstance(second, dict):
        return {k: without_volatile(first[k], second[k]) for k in first.keys() & second.keys()}
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        return list(map(without_volatile, first, second))
    return first if first == second else None


class StateReader:
    """Turns any object into a JSON value that changes when the object's results could."""

    def __init__(self, digests: FileDigests, folder: Path, project: Path | None = None) -> None:
        """A text that names a file, here or in `folder`, stands for the content of that file.

        The code in `project` is keyed by its source, and not by bytecode, which varies with Python.
        """
        self._digests, self._folder, self._project = digests, folder, project
        self._met: dict[int, tuple[object, State]] = {}

    def of(self, value: object) -> State:
        self._met = {}
        return self._read(value)

    def _read(self, value: Any) -> State:
        if isinstance(value, PRIMITIVES):
            return repr(value)
        if isinstance(value, str | Path):
            return self._text(str(value))
        if id(value) not in self._met:
            # The value is held, so that its id is not given to another. A cycle ends here.
            self._met[id(value)] = value, "itself"
            self._met[id(value)] = value, self._compound(value)
        return self._met[id(value)][1]

    def _compound(self, value: Any) -> State:
        match value:
            case bytes() | bytearray():
                return bytes_digest(bytes(value))
            case torch.device():
                return "device"
            case torch.Tensor():
                return _tensor(value)
            case np.ndarray() if value.dtype != object:
                return [str(value.dtype), list(value.shape), bytes_digest(value.tobytes())]
            case types.ModuleType():
                return value.__name__
            case types.MethodType():
                return self._read([value.__func__, value.__self__])
            case types.FunctionType():
                return self._function(value)
            case functools._lru_cache_wrapper() if not _is_installed(inspect.getmodule(value)):
                return [self._read(value.__wrapped__), self._cached_by(value)]
            case types.CodeType():
                is_keyed = self._project and Path(value.co_filename).is_relative_to(self._project)
                return self._read(
                    [None if is_keyed else value.co_code, value.co_names, value.co_consts]
                )
            case staticmethod() | classmethod():
                return self._read(value.__func__)
            case property():
                return self._read(value.fget)
            case type():
                module = sys.modules.get(value.__module__)
                if _is_installed(module):
                    return f"{value.__module__}.{value.__qualname__}"
                return [self._read(value.__bases__), self._attributes(vars(value))]
            case torch.nn.Module():
                # A scripted or quantised module keeps its weights out of its attributes.
                parts = [type(value), dict(value.state_dict()), getattr(value, "code", None)]
                return [self._read(parts), self._attributes(vars(value))]
            case set() | frozenset():
                return sorted(digest(self._read(item)) for item in value)
            case dict() | types.MappingProxyType():
                return {digest(self._read(k)): self._read(v) for k, v in value.items()}
            case list() | tuple():
                return list(map(self._read, value))
        return self._object(value)

    def _object(self, value: Any) -> State:
        """The state of any other object: what pickle would save of it, or else its attributes."""
        attributes = self._attributes(getattr(value, "__dict__", {}))
        with suppress(Exception):
            saved = value.__reduce_ex__(4)
            if not isinstance(saved, str):
                parts = [list(part) if isinstance(part, Iterator) else part for part in saved[1:]]
                return [self._read(type(value)), self._read(parts)]
        return [self._read(type(value)), getattr(value, "__name__", None), attributes]

    def _cached_by(self, wrapper: Any) -> State:
        """What `functools.cache` holds, such as a model. Only the collector can see into it."""
        held = gc.get_referents(wrapper)
        return sorted({digest(self._read(item)) for item in held if item is not vars(wrapper)})

    def _attributes(self, attributes: Mapping[str, object]) -> State:
        """The state of each attribute. Hooks lose their numbers, which vary between processes."""
        return {
            name: self._read(
                [*item.values()] if "_hooks" in name and isinstance(item, dict) else item
            )
            for name, item in attributes.items()
            if name not in IGNORED
        }

    def _function(self, function: types.FunctionType) -> State:
        """A function's state. A library's has its closure too, which may hold the user's code."""
        closure = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):
                closure.append(cell.cell_contents)
        if _is_installed(sys.modules.get(function.__globals__.get("__name__", ""))):
            return [function.__code__.co_qualname, self._read(closure)]
        names = set(_names_in(function.__code__))
        used = {name: value for name, value in function.__globals__.items() if name in names}
        for name, module in list(used.items()):
            if inspect.ismodule(module) and not _is_installed(module):
                used[name] = {k: v for k, v in vars(module).items() if k in names}
        defaults = function.__defaults__, function.__kwdefaults__
        return [self._read([function.__code__, defaults, closure]), self._attributes(used)]

    def _text(self, text: str) -> State:
        """A text's state: the digest of a file that it names, a folder's last name, or itself."""
        # Any text may come here, and the system refuses some as a path.
        with suppress(OSError, ValueError, RuntimeError):
            path = Path(text).expanduser()
            if files := [place for place in (path, self._folder / text) if place.is_file()]:
                return sorted({self._digests.of(file) for file in files})
            if path.is_absolute() and path.is_dir():
                # A loaded model remembers its folder, and its weights are read from memory.
                return "model" if (path / CONFIG).is_file() else path.name
        return text


class _ModuleFinder(StateReader):
    """Finds the PyTorch modules that a `StateReader` would meet, and reads no weights or files."""

    def modules(self, value: object) -> list[torch.nn.Module]:
        self.of(value)
        return [met for met, _ in self._met.values() if isinstance(met, torch.nn.Module)]

    def _compound(self, value: Any) -> State:
        is_data = isinstance(value, torch.Tensor | np.ndarray | bytes)
        return None if is_data else super()._compound(value)

    def _text(self, text: str) -> State:
        return text


def running_statistics(value: object) -> list[torch.Tensor]:
    """The buffers that a call of `value` would move, as their layers are in training mode."""
    return [
        buffer
        for module in _ModuleFinder(FileDigests(None), Path()).modules(value)
        if module.training and getattr(module, "track_running_stats", False)
        for buffer in module.buffers(recurse=False)
    ]


def _tensor(tensor: torch.Tensor) -> State:
    plain = tensor.detach().cpu()
    plain = plain.dequantize() if plain.is_quantized else plain.to_dense()
    content = plain.contiguous().reshape(-1).view(torch.uint8).numpy()
    return [str(tensor.dtype), list(tensor.shape), bytes_digest(content.data)]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names_in(inner)


def _is_installed(module: types.ModuleType | None) -> bool:
    """Whether the module belongs to Python, a library or logitbank, and not to the user."""
    if module is None or module.__name__ == "__main__":
        return False
    file = vars(module).get("__file__")
    is_ours = module.__name__.startswith("logitbank.")
    return is_ours or not file or any(map(Path(file).resolve().is_relative_to, INSTALLED))
