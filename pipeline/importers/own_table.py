"""A table of the user's own, under other column names."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import digest
from logitbank.pipeline.data import cells
from logitbank.pipeline.data.marks import with_marks
from logitbank.pipeline.data.rows import tidy
from logitbank.pipeline.data.table import Record, read_table, require_sound
from logitbank.pipeline.data.task import PROBLEMS_SHOWN, Problem, scan_task
from logitbank.pipeline.data.writing import new_task, write_rows
from logitbank.pipeline.settings import unknown

COLUMNS = (*cells.REQUIRED, *cells.OPTIONAL)


def import_table(table: Path, out: Path, mappings: Sequence[str], images: Path | None) -> list[str]:
    """Each mapping is OURS=THEIRS. Returns what there is to tell the user."""
    mapped = dict(map(_mapping, mappings))
    theirs = {name: name for name in COLUMNS if name not in mapped.values()} | mapped
    required = [theirs.get(name, name) for name in cells.REQUIRED]
    records = list(read_table(table, required, list(theirs.values())))
    for record in records:
        is_unlabelled = cells.is_unlabelled(_renamed(record, theirs).cells)
        require_sound(table, record, required[:1] if is_unlabelled else required)
    if not records:
        raise LogitbankError(f"{table} has no rows.")
    if absent := [name for name in mapped.values() if name not in records[0].cells]:
        raise LogitbankError(f"{table} has no column named {absent[0]!r}.")

    try:
        records, marks = with_marks([_renamed(record, theirs) for record in records])
    except LogitbankError as error:
        raise LogitbankError(
            f"{error} `--column split=NAME` or `--column group=NAME` also chooses one."
        ) from None
    base = (images or table.parent).resolve()
    sources = [Path(os.path.normpath(base / cells.image_of(r.cells))) for r in records]
    places = _places(sources, base)

    rows, missing = [], []
    with new_task(out, {"format": "table"}) as draft:
        for record, source in zip(records, sources, strict=True):
            row = {name: record.cells.get(name, "") for name in COLUMNS}
            if not source.is_file():
                missing.append(f"  line {record.line}: {source}")
                continue
            if not (copy := draft / "images" / places[source]).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, copy)
            rows.append(row | {"image": copy.relative_to(draft).as_posix()})
        if missing:
            lead = f"{len(missing):,} rows name a missing image. Mend them, or give --images."
            raise LogitbankError("\n".join([lead, *missing[:PROBLEMS_SHOWN]]))
        write_rows(draft, rows)
        task = scan_task(draft)
        if problems := task.problems[:PROBLEMS_SHOWN]:
            ours = [record.line for record in read_table(draft / "qa.csv", ["image"])]
            line_of = dict(zip(ours, (record.line for record in records), strict=True))
            shown = [f"  {Problem(line_of.get(p.line or 0), p.message)}" for p in problems]
            raise LogitbankError("\n".join([f"Mend these rows of {table}:", *shown]))
    taken = [
        f"Our column `{name}` is taken from {origin}."
        for name, origin in (("split", marks.split), ("group", marks.group))
        if origin not in ("", f"the column `{name}`")
    ]
    stops = [task.obstacle] if task.obstacle else []
    stops += [f"{overlap}: see `logitbank check {out}`." for overlap in task.split_record.overlap]
    warnings = [f"No project can use it yet. {reason}" for reason in stops]
    return [f"{len(rows):,} rows.", *taken, task.how_split, *warnings]


def _renamed(record: Record, theirs: dict[str, str]) -> Record:
    ours = {name: record.cells[own] for name, own in theirs.items() if own in record.cells}
    return replace(record, cells=ours)


def _places(sources: Sequence[Path], base: Path) -> dict[Path, Path]:
    """Where each copy goes. Folders that tell images apart are kept, as they may name videos."""
    outside = [source for source in sources if not source.is_relative_to(base)]
    shared = os.path.commonpath([source.parent for source in outside]) if outside else ""
    return {
        source: source.relative_to(base)
        if source.is_relative_to(base)
        else Path(digest(shared)[:8], source.relative_to(shared))
        for source in sources
    }


def _mapping(text: str) -> tuple[str, str]:
    ours, _, theirs = (tidy(part).lower() for part in text.partition("="))
    if ours not in COLUMNS or not theirs:
        raise LogitbankError(
            f"--column takes OURS=THEIRS: {unknown('column', ours, list(COLUMNS))}"
        )
    return ours, theirs
