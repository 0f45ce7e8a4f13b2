"""What we ask of DVC itself, in the project of the current folder."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil
from dvc.exceptions import DvcException
from dvc.repo import Repo

from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import MAGIC
from logitbank.stages.project.layout import IMAGE_LIST, LOCK
from logitbank.stages.project.params import load_yaml, save_yaml

EXPERIMENTS = Path(".dvc/tmp/exps")


class _UnstampedRepo(Repo):  # type: ignore[misc]
    """A repository that opens without writing. The usual one writes its date into .dvc/tmp."""

    _btime = None


@contextmanager
def repository(kind: type[Repo] = Repo, root: Path | None = None) -> Iterator[Any]:
    try:
        with kind(root and str(root)) as repo:
            yield repo
    except DvcException as error:
        raise LogitbankError(f"DVC cannot read this project: {error}") from None


def out_of_date(stages: Sequence[str]) -> list[str]:
    with repository() as repo:
        # Given targets, DVC would read dvc.lock again for each.
        changed = repo.status()
    return [name for name in stages if name in changed]


def unfinished_stages() -> list[str]:
    """The stages of ours that `dvc repro` would run, if the project has ever run under DVC."""
    if not LOCK.exists():
        return []
    with repository() as repo:
        ours = {s.addressing for s in repo.index.stages if _is_ours(s)} - {"survey", "report"}
        return [name for name in repo.status() if name in ours]


def altered_outputs(stage: str) -> list[str]:
    """The outputs of this stage that are there, and are not what dvc.lock records."""
    if not LOCK.exists():
        return []
    with repository() as repo:
        outs = (out for out in repo.index.outs if out.stage.addressing == stage)
        return [out.def_path for out in outs if "modified" in out.workspace_status().values()]


def users_uncached_outputs(root: Path) -> list[Path]:
    """What the user's own stages mark `cache: false`, by its path from the project's folder."""
    with repository(root=root) as repo:
        outs = (out for out in repo.index.outs if not (out.use_cache or _is_ours(out.stage)))
        return [Path(os.path.relpath(out.fs_path, repo.root_dir)) for out in outs]


def _is_ours(stage: Any) -> bool:
    return str(stage.cmd).startswith("logitbank ")


def locked_outputs(stages: Sequence[str]) -> dict[str, Any]:
    """What dvc.lock says of these stages' outputs, by path."""
    with repository() as repo:
        outs = [out for out in repo.index.outs if out.stage.addressing in stages and out.hash_info]
        return {out.def_path: _entry(out) for out in outs}


def _entry(out: Any) -> dict[str, Any]:
    return {"md5": out.hash_info.value, "size": out.meta.size, "nfiles": out.meta.nfiles}


def require_frozen_outputs(recorded: dict[str, Any]) -> None:
    """Stop before DVC reaches a frozen stage, as it records whatever the outputs hold.

    Where it has done so already, dvc.lock gets back the entries that are `recorded`.
    """
    with repository() as repo:
        ours = (out for out in repo.index.outs if _is_ours(out.stage))
        outs = {out.def_path: out for out in ours if out.stage.frozen and out.hash_info}
        if any(
            out.hash_info.value != recorded[p]["md5"] for p, out in outs.items() if p in recorded
        ):
            _relock(recorded)
            return require_frozen_outputs({})
        changed = [path for path, out in outs.items() if out.workspace_status()]
    if changed:
        more = f" and {len(changed) - 1} more" if len(changed) > 1 else ""
        raise LogitbankError(
            f"A frozen step can never run again, and its output is missing or altered: "
            f"{changed[0]}{more}. Restore it with `dvc checkout --force`, or `dvc pull --force`."
        )


def check_out_frozen_stages() -> None:
    with repository() as repo:
        frozen = [s.addressing for s in repo.index.stages if _is_ours(s) and s.frozen]
        repo.checkout(frozen, force=True, allow_missing=True)


def _relock(recorded: dict[str, Any]) -> None:
    lock = load_yaml(LOCK)
    for stage in lock["stages"].values():
        for out in stage.get("outs", ()):
            out.update({k: v for k, v in recorded.get(out["path"], {}).items() if k in out})
    save_yaml(LOCK, lock)


def experiment_copies() -> dict[Path, bool]:
    """The copies of the project that experiments have, or left behind, and whether each runs."""
    folders = [
        Path(process.info["cwd"]) for process in psutil.process_iter(["cwd"]) if process.info["cwd"]
    ]
    copies = [*EXPERIMENTS.glob("tmp*/"), *EXPERIMENTS.glob("standalone/tmp*/")]
    return {
        copy: any(folder.is_relative_to(copy.resolve()) for folder in folders)
        for copy in sorted(copies)
    }


@dataclass(frozen=True)
class ImageList:
    """What an output was made from, as its images.json says."""

    task: str | None = None
    split: str | None = None
    images: Sequence[str] = ()


@dataclass(frozen=True)
class CachedOutput:
    """One version of a folder in DVC's cache. It may be one of the user's own."""

    listing: Path
    files: dict[str, Path]
    current_at: Path | None  # the output that has this version now

    @cached_property
    def made_from(self) -> ImageList:
        with suppress(FileNotFoundError, ValueError, TypeError, KeyError):
            found = json.loads(self.files[IMAGE_LIST].read_bytes())
            return ImageList(found["task"], found["split"], found["images"])
        return ImageList()

    @property
    def images(self) -> Sequence[str]:
        return self.made_from.images


class DvcCache:
    """DVC's cache of this project, in which `retire` looks for a task's data."""

    def __init__(self) -> None:
        with repository(_UnstampedRepo) as repo:
            self._folder = Path(repo.cache.local.path)
            self._current = {
                self._object(out.hash_info.value): Path(out.fs_path)
                for out in repo.index.outs
                if out.hash_info
            }
            self._ours = {Path(out.fs_path) for out in repo.index.outs if _is_ours(out.stage)}
        self._is_shared = not self._folder.is_relative_to(Path.cwd())

    @property
    def outputs(self) -> list[CachedOutput]:
        """Every version of every folder that the cache holds now."""
        return list(map(self._output, sorted(self._folder.glob("*/*.dir"))))

    def added_by_user(self) -> list[Path]:
        """The paths that the cache has a copy of, and that no stage of ours makes."""
        return [at for kept, at in self._current.items() if at not in self._ours and kept.exists()]

    def copies_of(self, md5s: Iterable[str]) -> list[Path]:
        return [path for path in map(self._object, md5s) if path.exists()]

    def is_of(self, output: CachedOutput, task: str, splits: Sequence[str]) -> bool:
        """Whether it was made from these splits. In a shared cache, a task's name cannot tell."""
        is_ours = output.made_from.task == task and not self._is_shared
        return is_ours and output.made_from.split in splits

    def files_of(self, going: Sequence[CachedOutput]) -> list[Path]:
        """The files that only these outputs have, ordered so that a second attempt can finish."""
        listings = [output.listing for output in going]
        needed = set(self._current) - set(listings)
        for output in self.outputs:
            if output.listing not in listings:
                needed.update(output.files.values())
        last = [*(output.files[IMAGE_LIST] for output in going), *listings]
        first = sorted({path for output in going for path in output.files.values()} - set(last))
        return [
            path for path in [*first, *dict.fromkeys(last)] if path not in needed and path.exists()
        ]

    def strays(self, is_unwanted: Callable[[Path], bool]) -> Iterator[Path]:
        """Files of ours that no listing has, as when DVC was killed while it stored a folder."""
        ours = self.single_files(b'{\n  "format', b'{\n  "task', MAGIC)
        return (path for path in ours if path not in self._current and is_unwanted(path))

    def single_files(self, *beginnings: bytes) -> Iterator[Path]:
        """The files that are part of no folder, and that begin in one of these ways."""
        listed = {
            path for output in self.outputs for path in (output.listing, *output.files.values())
        }
        for path in sorted(set(self._folder.glob("*/*")) - listed):
            with path.open("rb") as file:
                start = file.read(max(map(len, beginnings)))
            if start.startswith(beginnings):
                yield path

    def _output(self, listing: Path) -> CachedOutput:
        entries = json.loads(listing.read_bytes())
        files = {entry["relpath"]: self._object(entry["md5"]) for entry in entries}
        return CachedOutput(listing, files, self._current.get(listing))

    def _object(self, md5: str) -> Path:
        return self._folder / md5[:2] / md5[2:]
