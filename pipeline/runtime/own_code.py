"""The user's own Python files. Unlike our code they have no version, so their source keys them."""

import ast
import importlib.util
import sys
import traceback
import types
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from logitbank.cache.errors import LogitbankError, OwnCodeError
from logitbank.cache.keys import digest, file_digest

# The project files that may have been imported, so that the next load reads them afresh.
_sources: set[str] = set()
_added_paths: set[str] = set()


def load_own_file(file: Path, project: Path) -> tuple[types.ModuleType, str]:
    """The module, and a digest of its source and of the project files that it imports."""
    import cloudpickle

    file, project = file.resolve(), project.resolve()
    _start_afresh([file.parent, project])
    _drop_bytecode(_with_imports({file}, project))
    before = set(sys.modules)
    name = f"logitbank_own_{file.stem}"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(file)
    with _no_new_bytecode():
        exec(compile(file.read_bytes(), file, "exec"), vars(module))

    files = {file}
    for new, path in _module_files().items():
        if new == name or (new not in before and _is_own(Path(path), project)):
            files.add(Path(path))
            # Dask workers may not find the file, so its classes travel whole.
            cloudpickle.register_pickle_by_value(sys.modules[new])
    files = _with_imports(files, project)
    _sources.update(map(str, files))
    # A file that is imported by a computed name is known only now.
    if _drop_bytecode(files):
        return load_own_file(file, project)
    return module, digest(sorted(map(file_digest, files)))


@contextmanager
def blaming(who: str) -> Iterator[None]:
    """Say where the user's code failed. A lack of GPU memory is left for `HalvingTeacher`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, LogitbankError) or type(error).__name__ == "OutOfMemoryError":
            raise
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not _is_library(Path(f.filename).resolve())]
        shown = [] if isinstance(error, SyntaxError) else own[-3:]
        lines = [*traceback.format_list(shown), *traceback.format_exception_only(error)]
        raise OwnCodeError(f"{who} failed:\n{''.join(lines).rstrip()}") from error


def _drop_bytecode(sources: set[Path]) -> bool:
    """Whether any had a .pyc, which goes by size and date, and so could be stale."""
    cached = (Path(importlib.util.cache_from_source(str(source))) for source in sources)
    found = [file for file in cached if file.exists()]
    for file in found:
        file.unlink(missing_ok=True)
    return bool(found)


@contextmanager
def _no_new_bytecode() -> Iterator[None]:
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before


def _module_files() -> dict[str, str]:
    # Not by `getattr`, which makes a lazy module import all that it offers.
    found = {
        name: getattr(one, "__dict__", {}).get("__file__")
        for name, one in list(sys.modules.items())
    }
    return {name: file for name, file in found.items() if isinstance(file, str)}


def _start_afresh(folders: list[Path]) -> None:
    for name, file in _module_files().items():
        if file in _sources:
            del sys.modules[name]
    sys.path[:] = [entry for entry in sys.path if entry not in _added_paths]
    _added_paths.clear()
    _added_paths.update(str(folder) for folder in folders if str(folder) not in sys.path)
    # Last, so that a file named like a library does not take its place.
    sys.path.extend(sorted(_added_paths, reverse=True))
    importlib.invalidate_caches()


def _is_own(path: Path, project: Path) -> bool:
    """The project's folder may also hold a virtual environment, or a clone of logitbank."""
    path = path.resolve()
    return path.is_relative_to(project) and not _is_library(path)


def _is_library(path: Path) -> bool:
    ours = [Path(__file__).resolve().parents[2] / part for part in ("cache", "pipeline", "stages")]
    return "site-packages" in path.parts or any(map(path.is_relative_to, ours))


def _with_imports(files: set[Path], project: Path) -> set[Path]:
    """Read from the text, as an import inside a function has not run yet."""
    roots = [Path(entry) for entry in sys.path if _is_own(Path(entry), project)]
    found, waiting = set[Path](), list(files)
    while waiting:
        if (file := waiting.pop().resolve()) not in found:
            found.add(file)
            named = _files_named_in(file, roots) if file.suffix == ".py" else ()
            waiting += [path for path in named if path.is_file() and _is_own(path, project)]
    return found


def _files_named_in(file: Path, roots: list[Path]) -> Iterator[Path]:
    """Every file that the imports of this one could mean."""
    for node in ast.walk(ast.parse(file.read_bytes(), file)):
        if isinstance(node, ast.Import):
            names, folders = [alias.name for alias in node.names], roots
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
            folders = [file.parents[node.level - 1]] if node.level else roots
        else:
            continue
        for name in names:
            for folder in folders:
                for part in name.split("."):
                    yield folder / f"{part}.py"
                    folder = folder / part
                    yield folder / "__init__.py"
