"""Holding each hub model of a project to one commit, so that a later one changes nothing."""

import logging
import re
from pathlib import Path

from logitbank.cache.bank import Bank, project_home
from logitbank.cache.errors import DamageError, LogitbankError
from logitbank.cache.files import read_json, write_json
from logitbank.cache.keys import digest
from logitbank.pipeline.defaults import IMPORTED
from logitbank.pipeline.runtime import hub

# The commit of each name that params.yaml gives without one. Git tracks it, and DVC does not.
PINS = Path("models.lock")
COMMIT = re.compile("[0-9a-f]{40}")
log = logging.getLogger(__name__)


def with_commit(name: str) -> str:
    """A hub name as `name@commit`, or as it is where the commit cannot be found out."""
    return _at(name, hub.current_commit(name) if _can_move(name) else None)


def pinned(name: str, root: Path) -> str:
    """The name with the commit that the project has recorded for it, if it has."""
    return _at(name, _pins(root).get(name))


def as_last_used(name: str, bank: Bank) -> str:
    """The name with the commit that the bank last used, if any, which `survey` would pin."""
    return _at(name, _commit_last_used(name, bank) if _can_move(name) else None)


def pin(name: str, bank: Bank) -> None:
    """Record the commit of this model, as `locate` gave it, if it has none yet."""
    if not _can_move(name):
        return
    if commit := _commit_last_used(name, bank) or hub.current_commit(name):
        # In the project's real folder, where it outlives an experiment's copy.
        file = project_home() / PINS
        with bank.claim(digest(str(file.resolve()))):
            pins = {name: commit} | _read(file)
            write_json(file, dict(sorted(pins.items())))
        log.info("Pinned %s in %s. Commit that file.", _at(name, pins[name]), PINS)


def _at(name: str, commit: str | None) -> str:
    return f"{name.partition('@')[0]}@{commit}" if commit else name


def _can_move(name: str) -> bool:
    is_fixed = (
        name == IMPORTED
        or name.endswith((".py", ".zarr"))
        or COMMIT.fullmatch(name.partition("@")[2])
    )
    return not (is_fixed or Path(name).expanduser().exists())


def _commit_last_used(name: str, bank: Bank) -> str | None:
    """The commit that the bank last saw, which a project keeps though the hub has moved on."""
    memos = {folder.name: bank.memo(folder) for folder in hub.snapshots(name)}
    used = {commit: memo.stat().st_mtime_ns for commit, memo in memos.items() if memo.exists()}
    return max(used, key=used.__getitem__, default=None)


def _pins(root: Path) -> dict[str, str]:
    """The commits by name, also from the real folder, as an experiment has only those in Git."""
    is_running_here = root.resolve() == Path.cwd()
    return (_read(project_home() / PINS) if is_running_here else {}) | _read(root / PINS)


def _read(file: Path) -> dict[str, str]:
    try:
        pins = read_json(file) if file.exists() else {}
    except DamageError:
        pins = None
    if not isinstance(pins, dict) or not all(COMMIT.fullmatch(str(c)) for c in pins.values()):
        raise LogitbankError(
            f"{file} must be a JSON object that gives each hub name its commit. "
            "Restore it from Git, or delete it to have the models pinned again."
        )
    return pins
