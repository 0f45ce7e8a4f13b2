"""Finding a project's inputs and its bank, also from the copy that a DVC experiment runs in."""

import os
from collections.abc import Mapping
from pathlib import Path

from logitbank.cache.bank import Bank, project_home
from logitbank.stages.project.pins import pinned
from logitbank.stages.project.provenance import Provenance


def locate(name: str, root: Path) -> str:
    """A path or hub model named in params.yaml. An experiment's copy holds no untracked path."""
    for base in (root, project_home()) if root == Path() else (root,):
        if (found := base / Path(name).expanduser()).exists():
            return str(found)
    return pinned(name, root)


def in_experiment_copy() -> bool:
    return project_home().resolve() != Path.cwd()


def used_bank(root: Path | None, tasks: Mapping[str, Path]) -> Bank:
    """Noted on both sides: `gc` spares a bank's projects, and `retire` cleans each bank."""
    bank, home = Bank(root), project_home().resolve()
    bank.serve(home)
    if os.access(home, os.W_OK):
        with Provenance.editing(home) as provenance:
            provenance.add_bank(bank, home)
            provenance.add_tasks(tasks)
    return bank
