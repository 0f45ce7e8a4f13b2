"""A table of the user's own, under other column names."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import digest
from logitbank.pipeline.data import cells
from logitbank.pipeline.data.rows import tidy
from logitbank.pipeline.data.table import read_table, sound_records
from logitbank.pipeline.data.task import Problem, scan_task
from logitbank.pipeline.data.writing import new_task, write_rows
from logitbank.pipeline.settings import unknown

COLUMNS = (*cells.REQUIRED, *cells.OPTIONAL)


def import_table(table: Path, out: Path, mappings: Sequence[str], images: Path | None) -> list[str]:
    """Each mapping is OURS=THEIRS. Returns what there is to tell the user."""
    mapped = dict(map(_mapping, mappings))
    theirs = {name: name for name in COLUMNS if name not in mapped.values()} | mapped
    required = [theirs.get(name, name) for name in cells.REQUIRED]
    records = list(sound_records(table, required, list(theirs.values())))
    if not records:
        raise LogitbankError(f"{table} has no rows.")
    if absent := [name for name in mapped.values() if name not in records[0].cells]:
        raise LogitbankError(f"{table} has no column named {absent[0]!r}.")

    rows, missing, base = [], [], (images or table.parent).resolve()
    with new_task(out, {"format": "table"}) as draft:
        for record in records:
            row = {name: record.cells.get(theirs.get(name, ""), "") for name in COLUMNS}
            source = Path(os.path.normpath(base / row["image"].replace("\\", "/")))
            if not source.is_file():
                missing.append(f"  line {record.line}: {source}")
                continue
            inside = source.is_relative_to(base)
            place = (
                source.relative_to(base)
                if inside
                else Path(digest(str(source.parent))[:8], source.name)
            )
            if not (copy := draft / "images" / place).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, copy)
            rows.append(row | {"image": copy.relative_to(draft).as_posix()})
        if missing:
            lead = f"{len(missing):,} rows name a missing image. Mend them, or give --images."
            raise LogitbankError("\n".join([lead, *missing[:20]]))
        write_rows(draft, rows)
        if problems := scan_task(draft).problems:
            ours = [record.line for record in read_table(draft / "qa.csv", ["image"])]
            line_of = dict(zip(ours, (record.line for record in records), strict=True))
            shown = [f"  {Problem(line_of.get(p.line or 0), p.message)}" for p in problems[:20]]
            raise LogitbankError("\n".join([f"Mend these rows of {table}:", *shown]))
    return [f"{len(rows):,} rows."]


def _mapping(text: str) -> tuple[str, str]:
    ours, _, theirs = (tidy(part).lower() for part in text.partition("="))
    if ours not in COLUMNS or not theirs:
        raise LogitbankError(
            f"--column takes OURS=THEIRS: {unknown('column', ours, list(COLUMNS))}"
        )
    return ours, theirs
