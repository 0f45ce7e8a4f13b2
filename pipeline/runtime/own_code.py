"""The user's own Python files. Unlike our code they have no version, so their source keys them."""

import ast
import importlib
import sys
import traceback
import types
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import machinery
from pathlib import Path

from logitbank.cache.errors import LogitbankError, OwnCodeError
from logitbank.cache.keys import digest, file_digest

# The folders whose Python files this process imports from their source alone.
source_folders: set[Path] = set()
# The project files that may have been imported, so that the next load reads them afresh.
_sources: set[str] = set()
_added_paths: set[str] = set()


def load_own_file(file: Path, project: Path) -> tuple[types.ModuleType, str]:
    """The module, and a digest of its source and of the project files that it imports."""
    import cloudpickle

    file, project = file.resolve(), project.resolve()
    import_from_source([project])
    _start_afresh([file.parent, project])
    before = set(sys.modules)
    name = f"logitbank_own_{file.stem}"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(file)
    exec(compile(file.read_bytes(), file, "exec"), vars(module))

    files = {file}
    for new, path in _module_files().items():
        if new == name or (new not in before and _is_own(Path(path), project)):
            files.add(Path(path))
            # Dask workers may not find the file, so its classes travel whole.
            cloudpickle.register_pickle_by_value(sys.modules[new])
    files = _with_imports(files, project)
    _sources.update(map(str, files))
    return module, digest(sorted(map(file_digest, files)))


def import_from_source(projects: Iterable[Path]) -> None:
    """From now on, neither read nor write a .pyc file for the user's code in these folders.

    Python trusts one by its source's size and date, so it could be older than the keyed source.
    """
    if new := set(projects) - source_folders:
        if not source_folders:
            sys.path_hooks.insert(0, _source_finder)
        source_folders.update(new)
        sys.path_importer_cache.clear()


@contextmanager
def blaming(who: str) -> Iterator[None]:
    """Say where the user's code failed. A lack of GPU memory is left for `HalvingTeacher`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, LogitbankError) or type(error).__name__ == "OutOfMemoryError":
            raise
        frames = traceback.extract_tb(error.__traceback__)
        users_frames = [f for f in frames if not _is_library(Path(f.filename).resolve())]
        shown = [] if isinstance(error, SyntaxError) else users_frames[-3:]
        lines = [*traceback.format_list(shown), *traceback.format_exception_only(error)]
        raise OwnCodeError(f"{who} failed:\n{''.join(lines).rstrip()}") from error


class _SourceLoader(machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> types.CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def _source_finder(folder: str) -> machinery.FileFinder:
    """A hook for `sys.path_hooks`, which passes a folder on to the next by raising ImportError."""
    if not (Path(folder).is_dir() and any(_is_own(Path(folder), root) for root in source_folders)):
        raise ImportError(folder)
    return machinery.FileFinder(
        folder,
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_SourceLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )


def _module_files() -> dict[str, str]:
    # Not by `getattr`, which makes a lazy module import all that it offers.
    found = {
        name: getattr(module, "__dict__", {}).get("__file__")
        for name, module in list(sys.modules.items())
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
    """Whether it is the user's code, and not that of a virtual environment or of logitbank."""
    path = path.resolve()
    return path.is_relative_to(project) and not _is_library(path)


def _is_library(path: Path) -> bool:
    ours = [Path(__file__).resolve().parents[2] / part for part in ("cache", "pipeline", "stages")]
    return "site-packages" in path.parts or any(map(path.is_relative_to, ours))


def _with_imports(files: set[Path], project: Path) -> set[Path]:
    """The files and all that they import. Their text is read, as some imports have yet to run."""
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
