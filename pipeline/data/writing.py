"""Writing a task's folder, for `import` and `generate-qa`."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import checksums, is_litter, publishing, write_json
from logitbank.cache.keys import digest
from logitbank.pipeline.data.tables.cells import REQUIRED
from logitbank.pipeline.data.tables.formats import guarded
from logitbank.pipeline.data.task import SOURCE_NOTE, source_note


@contextmanager
def new_task(out: Path, note: dict[str, Any]) -> Iterator[Path]:
    """Yield a folder to fill. `note` may be added to meanwhile, and ends up in source.json."""
    require_unedited(out)
    with publishing(out) as draft:
        draft.mkdir()
        yield draft
        write_json(draft / SOURCE_NOTE, {**note, "contents": _contents(draft)})
        require_unedited(out)


def require_unedited(out: Path) -> None:
    """Only a task that we wrote, and that nobody has corrected since, may be replaced."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if source_note(out).get("contents") != _contents(out):
        raise LogitbankError(f"{out} holds files of yours, or edits. Choose another --out.")


def write_rows(folder: Path, rows: Sequence[Mapping[str, object]], file: str = "qa.csv") -> None:
    """Without the optional columns that no row fills."""
    columns = [name for name in rows[0] if name in REQUIRED or any(row[name] != "" for row in rows)]
    with (folder / file).open("w", newline="", encoding="utf-8") as stream:
        table = csv.writer(stream, lineterminator="\n")
        table.writerow(map(guarded, columns))
        table.writerows([guarded(row[name]) for name in columns] for row in rows)


def _contents(folder: Path) -> str:
    files = checksums(folder).items()
    return digest({k: v for k, v in files if k != SOURCE_NOTE and not is_litter(Path(k))})
