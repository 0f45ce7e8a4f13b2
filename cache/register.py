"""The projects that use a bank, so that one's `gc` spares the others' work."""

from contextlib import suppress
from pathlib import Path

from logitbank.cache.errors import DamageError
from logitbank.cache.files import read_sealed, write_sealed
from logitbank.cache.keys import digest

FORMAT_VERSION = 1


class Register:
    """Each project has a note with its path, and a list of all the keys that it has used."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, project: Path, identity: str | None = None) -> None:
        """Another project that was at this path may have moved, and is kept as `PATH@IDENTITY`."""
        note = self._note(project)
        with suppress(DamageError):
            known = read_sealed(note, FORMAT_VERSION).get("identity")
            if identity in (known, None):
                return
            if known:
                self.move(project, Path(f"{project}@{known}"))
        if not note.exists():
            self._folder.mkdir(exist_ok=True)
            note.with_suffix(".used").touch()
        write_sealed(note, {"path": str(project), "identity": identity}, FORMAT_VERSION)

    def remove(self, project: Path) -> None:
        self._note(project).unlink(missing_ok=True)
        self._note(project).with_suffix(".used").unlink(missing_ok=True)

    def move(self, old: Path, new: Path) -> None:
        self.add(new)
        self.note_use(new, *sorted(self.used(old) or ()))
        self.remove(old)

    def note_use(self, project: Path, *keys: str) -> None:
        with self._note(project).with_suffix(".used").open("a") as file:
            file.writelines(f"{key}\n" for key in keys)

    def used(self, project: Path) -> set[str] | None:
        """None if it last ran under release 0.1.0, which kept no list."""
        file = self._note(project).with_suffix(".used")
        return set(file.read_text().split()) if file.exists() else None

    def projects(self, strictly: bool = False) -> list[Path]:
        """A project mends its own damaged note. Until then, only `strictly` stops at it."""
        found = []
        for note in sorted(self._folder.glob("*.json")):
            try:
                found.append(Path(read_sealed(note, FORMAT_VERSION)["path"]))
            except DamageError:
                if strictly:
                    raise
        return found

    def _note(self, project: Path) -> Path:
        return self._folder / f"{digest(str(project))}.json"
