"""`import table`: a task from tables of the user's own, or from any that have no reader."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from logitbank.cache.digests import FileDigests
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import scratch_in
from logitbank.cache.keys import digest
from logitbank.pipeline.data.images.stills import copy_of
from logitbank.pipeline.data.rows import grouped, tidy
from logitbank.pipeline.data.tables import cells
from logitbank.pipeline.data.tables.choices import with_chosen_answers
from logitbank.pipeline.data.tables.table import Record, read_table
from logitbank.pipeline.data.task import (
    LEFT_OUT_TABLE,
    MALFORMED,
    OVERLAP_NOTE,
    ImageKeys,
    Problem,
    Task,
    faulty,
    new_task,
    scan_task,
    write_rows,
)
from logitbank.pipeline.data.text import counted
from logitbank.pipeline.importers.table.image_lookup import EmbeddedImages, look_up
from logitbank.pipeline.importers.table.joins import Tables, with_file_splits
from logitbank.pipeline.importers.table.labels import Labels, in_one_order
from logitbank.pipeline.importers.table.options import COLUMNS, TableOptions
from logitbank.pipeline.importers.table.records import read_tables, rewritten, with_sources

EXAMPLES_SHOWN, LONGEST_SHOWN = 3, 200


@dataclass(slots=True)
class Entry:
    """A record on its way into the task."""

    record: Record
    base: Path  # where its image's path starts from
    source: Path | None = None
    image: str = ""  # its place in the task
    problem: Problem | None = None

    @property
    def split(self) -> str:
        return cells.SPLIT_NAMES.get(self.record.cells.get("split", "").lower(), "")

    def leave_out(self, kind: str, message: str) -> None:
        self.problem = self.problem or Problem.at(self.record, kind, message)


def import_tables(files: Sequence[Path], out: Path, options: TableOptions) -> list[str]:
    """Write the task, and return what there is to tell the user."""
    files = _distinct([*files, *options.splits], options)
    with new_task(out, {"format": "table"}) as draft:
        with scratch_in(draft, "embedded") as scratch:
            embedded = EmbeddedImages(scratch.resolve())
            listed = read_tables(files, options, embedded.path_of)
            tables = {
                file: records if options.asks_each_label else with_chosen_answers(records)
                for file, records in rewritten(listed, options).items()
            }
            records, notes = with_file_splits(tables, options.splits)
            records, sources = with_sources(records)
            passed_over = sum(map(len, listed.values())) - len(records)
            labels = Labels.of(records, options) if options.asks_each_label else None
            if not labels:
                records, warnings = in_one_order(records, merges=bool(options.question))
                notes += warnings
            entries = list(map(Entry, records, _bases(tables, options.images)))
            notes += _find_images(entries)
            _require_most(entries)
            _copy_images(entries, draft, embedded.folder)
        entries = list(_for_each_label(entries, labels)) if labels else entries
        task = _write(entries, draft)
    counts = Counter(row.split for row in task.with_unlabelled + task.left_out)
    splits = ", ".join(f"{count:,} {split}" for split, count in counts.items())
    lines = [f"{counted(counts.total(), 'row')} ({splits}).", *_left_out(entries)]
    if len(entries) > counts.total():
        lines.append(f"{out / LEFT_OUT_TABLE} lists the rows that are left out.")
    if labels:
        lines.append(labels.summary(entry.record for entry in _sound(entries)))
    if passed_over:
        lines.append(f"--only passed over {counted(passed_over, 'row')}.")
    lines += notes + [
        f"Our column `{name}` is taken from {origin}."
        for name, origin in (("split", sources.split), ("group", sources.group))
        if origin not in ("", f"the column `{name}`")
    ]
    stops = [task.obstacle] if task.obstacle else []
    if overlap := task.split_record.overlap:
        stops.append(
            f"{'; '.join(overlap)}: see `logitbank check {out}`. If the split was published like "
            f"this, create the file {out / OVERLAP_NOTE}."
        )
    return [*lines, task.how_split, *(f"No project can use it yet. {stop}" for stop in stops)]


def _distinct(files: Sequence[Path], options: TableOptions) -> list[Path]:
    if not options.question and (folder := next(filter(Path.is_dir, files), None)):
        raise LogitbankError(
            f"{folder} is a folder. Name the tables in it, as with {folder}/*.json. If it has a "
            "folder of images for each label, give --question TEXT."
        )
    return [same[0] for same in grouped(files, lambda file: str(file.resolve())).values()]


def _bases(tables: Tables, images: Path | None) -> Iterator[Path]:
    for file, records in tables.items():
        yield from [(file if file.is_dir() else images or file.parent).resolve()] * len(records)


def _find_images(entries: Sequence[Entry]) -> list[str]:
    """Find each entry's image, and return a note for each split whose images lie elsewhere."""
    for entry in entries:
        if entry.record.fault:
            entry.leave_out(MALFORMED, entry.record.fault)
        elif not entry.record.cells["image"]:
            entry.leave_out(faulty("image"), "the image is empty")
    parts = grouped(_sound(entries), lambda entry: f"{entry.base} {entry.split}")
    all_names = {cells.image_of(entry.record.cells) for entry in _sound(entries)}
    elsewhere: dict[str, Path] = {}
    for part in parts.values():
        base, names = part[0].base, [cells.image_of(entry.record.cells) for entry in part]
        matches = look_up(dict.fromkeys(names), base, part[0].split, all_names)
        for entry, name in zip(part, names, strict=True):
            if len(files := matches[name]) == 1:
                entry.source = files[0]
            else:
                cause = f"may be {files[0]} or {files[1]}" if files else f"is not in {base}"
                entry.leave_out(faulty("image"), f"the image {name[:LONGEST_SHOWN]} {cause}")
        if part[0].source not in (None, base / names[0]):
            elsewhere.setdefault(names[0], part[0].source or base)
    return [f"The image {name} is taken to be {path}." for name, path in elsewhere.items()]


def _copy_images(entries: Sequence[Entry], draft: Path, embedded: Path) -> None:
    """Copy the images into the task, with the folders that tell them apart and may name videos."""
    by_source = grouped(_sound(entries), lambda entry: str(entry.source))
    roots = [embedded, Path(os.path.commonpath({entry.base for entry in entries}))]
    files = list(map(Path, by_source))
    outside = [source for source in files if not any(map(source.is_relative_to, roots))]
    shared = os.path.commonpath([source.parent for source in outside]) if outside else ""
    for source, sharing in zip(files, by_source.values(), strict=True):
        root = next(filter(source.is_relative_to, roots), None)
        place = (
            source.relative_to(root) if root else digest(shared)[:8] / source.relative_to(shared)
        )
        try:
            content, suffix = copy_of(source)
        except LogitbankError as error:
            for entry in sharing:
                entry.leave_out(faulty("image"), str(error))
            continue
        image = f"images/{place.as_posix()}{suffix}"
        while (draft / image).exists():
            image += Path(image).suffix or "_"
        (draft / image).parent.mkdir(parents=True, exist_ok=True)
        (draft / image).write_bytes(content)
        for entry in sharing:
            entry.image = image


def _for_each_label(entries: Sequence[Entry], labels: Labels) -> Iterator[Entry]:
    """An entry for each image and label. One that is already left out stays as it is."""
    yield from (entry for entry in entries if entry.problem)
    by_image = grouped(_sound(entries), lambda e: f"{e.image} {e.record.cells.get('split')}")
    for of_image in by_image.values():
        for record in labels.rows([entry.record for entry in of_image]):
            entry = replace(of_image[0], record=record)
            if record.fault:
                entry.leave_out(faulty("label"), record.fault)
            yield entry


def _write(entries: Sequence[Entry], draft: Path) -> Task:
    """Write the task's table, without the rows that the task's reader finds unusable.

    It is read again without them, as they may have decided its groups. No image is decoded again.
    """
    images = ImageKeys(draft, FileDigests(None))
    while True:
        _require_most(entries)
        kept = _sound(entries)
        write_rows(draft, [_row(entry) for entry in kept])
        task = scan_task(draft, images=images)
        if not task.problems:
            break
        if not (of_rows := [problem for problem in task.problems if problem.line]):
            raise LogitbankError(task.problems[0].message)
        lines = (record.line for record in read_table(draft / "qa.csv", ["image"]))
        by_line = dict(zip(lines, kept, strict=True))
        for problem in of_rows:
            entry = by_line[problem.line or 0]
            message = problem.message.replace(str(draft / entry.image), str(entry.source))
            entry.leave_out(problem.kind, message)
    for image in {entry.image for entry in entries} - {entry.image for entry in kept} - {""}:
        (draft / image).unlink()
    if left_out := [entry for entry in entries if entry.problem]:
        write_rows(draft, list(map(_left_out_row, left_out)), LEFT_OUT_TABLE)
    return task


def _row(entry: Entry) -> dict[str, str]:
    record = entry.record
    ours = {name: record.cells.get(name, "") for name in COLUMNS}
    ours |= {name: tidy(ours[name]) for name in ("question", "answer")}
    # A question at fault is written as it is, for the task's reader to report.
    with suppress(LogitbankError):
        ours["question"] = cells.question_of(ours)
    return ours | record.others | {"image": entry.image}


def _left_out_row(entry: Entry) -> dict[str, str]:
    assert entry.problem
    given = {name: entry.record.cells.get(name, "") for name in (*cells.REQUIRED, "split")}
    return {"where": entry.record.where, "reason": entry.problem.message, **given}


def _sound(entries: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in entries if not entry.problem]


def _require_most(entries: Sequence[Entry]) -> None:
    """Refuse the import if most rows, of all or of one split, are at fault."""
    parts = {"": entries} | {
        f"{k} ": v for k, v in grouped(entries, lambda e: e.split).items() if k
    }
    for split, part in parts.items():
        if 2 * len(_sound(part)) < len(part):
            raise LogitbankError(_refusal(part, counted(len(part), f"{split}row")))


def _refusal(entries: Sequence[Entry], rows: str) -> str:
    kinds = Counter(entry.problem.kind for entry in entries if entry.problem)
    remedy = "Check each --column, or choose the rows to import with --only."
    if kinds.most_common(1)[0][0] == faulty("image"):
        remedy = (
            f"The images were looked for in {entries[0].base}, and none is ever downloaded. "
            "--images names another folder, and --column image=NAME another column."
        )
    lead = f"Most of the {rows} cannot be used, so nothing is imported. {remedy}"
    return "\n  ".join([lead, *_left_out(entries, "There are")])


def _left_out(entries: Sequence[Entry], lead: str = "Left out:") -> Iterator[str]:
    problems = [(entry.problem, entry.record) for entry in entries if entry.problem]
    for kind, alike in grouped(problems, lambda pair: pair[0].kind).items():
        splits = Counter(record.cells.get("split", "") for _, record in alike)
        shares = ", ".join(f"{count:,} {split}" for split, count in splits.items() if split)
        yield f"{lead} {counted(len(alike), 'row')} with {kind}{f' ({shares})' if shares else ''}."
        yield from (f"  {problem}" for problem, _ in alike[:EXAMPLES_SHOWN])
