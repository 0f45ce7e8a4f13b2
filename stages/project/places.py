"""Finding a project's inputs and its bank, also from the copy that a DVC experiment runs in."""

from pathlib import Path

from logitbank.cache.bank import Bank, project_home
from logitbank.cache.files import read_json, write_json
from logitbank.stages.project.layout import BANKS
from logitbank.stages.project.pins import pinned


def locate(name: str, root: Path) -> str:
    """A path or hub model named in params.yaml. An experiment's copy holds no untracked path."""
    for base in (root, project_home()):
        if (found := base / Path(name).expanduser()).exists():
            return str(found)
    return pinned(name, root)


def used_bank(root: Path | None) -> Bank:
    """Noted on both sides: `gc` spares a bank's projects, and `retire` cleans each bank."""
    bank, home = Bank(root), project_home()
    bank.register(home)
    noted = read_json(home / BANKS) if (home / BANKS).exists() else []
    # The project's own bank is noted by its place in it, so that a copy cleans its own.
    inside = bank.root.is_relative_to(home.resolve())
    place = str(bank.root.relative_to(home.resolve()) if inside else bank.root)
    if place not in noted:
        write_json(home / BANKS, [*noted, place])
    return bank
