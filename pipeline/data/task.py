"""A task, which is a folder with a table of questions and their images: reading and writing one."""

import csv
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Self, TypeVar

from logitbank.cache.bank import Bank
from logitbank.cache.digests import FileDigests
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import checksums, is_litter, publishing, read_json, write_json
from logitbank.cache.keys import KEY_LENGTH, digest
from logitbank.pipeline.data.images.cores import on_cores
from logitbank.pipeline.data.images.stills import READING_VERSION, read_image
from logitbank.pipeline.data.rows import (
    MOST_ANSWER_CHARACTERS,
    MOST_ANSWERS,
    UNLABELLED,
    Row,
    answer_name,
    tidy,
)
from logitbank.pipeline.data.splits.draw import place_frames, split_rows
from logitbank.pipeline.data.splits.groups import (
    SplitSources,
    with_splits_and_groups,
    without_idle_split,
)
from logitbank.pipeline.data.splits.likeness import SIGNATURE_VERSION, signature_of
from logitbank.pipeline.data.splits.overlap import SplitRecord, overlap_within
from logitbank.pipeline.data.tables import cells
from logitbank.pipeline.data.tables.cells import REQUIRED
from logitbank.pipeline.data.tables.choices import with_chosen_answers
from logitbank.pipeline.data.tables.formats import LINE, guarded
from logitbank.pipeline.data.tables.table import MissingColumnError, Record, read_table
from logitbank.pipeline.data.text import LABELS_FORM, counted, listed_labels

TABLES = ("qa.csv", "qa.tsv", "qa.jsonl", "qa.json", "qa.xlsx", "qa.parquet")
# An optional second table, all of whose rows are unlabelled.
UNLABELLED_TABLE = "unlabelled.csv"
# An optional list of the answers that there are, of which the rows may have only some.
POSSIBLE_ANSWERS = "possible-answers.txt"
# In a task that `import` or `generate-qa` wrote.
SOURCE_NOTE = "source.json"
# In the source note: how a split that the table gives was once made.
HOW_SPLIT = "how_split"
# The rows that `import table` could not use.
LEFT_OUT_TABLE = "left-out.csv"
# A file of this name declares that the published split overlaps.
OVERLAP_NOTE = "published-overlap.txt"
PROBLEMS_SHOWN = 20
Value = TypeVar("Value")
MALFORMED = "a malformed cell"


@dataclass(frozen=True)
class Problem:
    """Something that is wrong with a task, and the line of its table where that is."""

    line: int | None
    message: str
    # What rows like this one have, to count them by. Empty for a problem of the whole task.
    kind: str = ""
    unit: str = LINE  # what `line` counts

    @classmethod
    def at(cls, row: Row | Record, kind: str, message: str) -> Self:
        return cls(row.line, message, kind, row.unit)

    @property
    def where(self) -> str:
        return f"{self.unit} {self.line}" if self.line else ""

    def __str__(self) -> str:
        return f"{self.where}: {self.message}" if self.line else self.message


def faulty(column: str) -> str:
    """The `Problem.kind` of a row whose cell in this column is at fault."""
    return "a missing or unreadable image" if column == "image" else f"an empty or faulty {column}"


@dataclass
class Task:
    folder: Path
    rows: list[Row] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    # These two count every labelled row in the table, also those that have a problem.
    listed_answers: Counter[str] = field(default_factory=Counter)
    listed_rows: int = 0
    marks_splits: bool = False
    how_split: str = SplitRecord.how
    # Why no fair split could be drawn, if none could.
    obstacle: str = ""
    declares_overlap: bool = False
    # Whether this is what is left of a frozen step's task, which can no longer be edited.
    frozen: bool = False
    needs_answers: bool = True
    # Frames to ask teachers about. They have no answer, may have no question, and are not `rows`.
    unlabelled: list[Row] = field(default_factory=list)
    # The unlabelled frames of videos that a drawn split holds out. Nothing uses them.
    left_out: list[Row] = field(default_factory=list)
    # Those in its file of that name. A transfer teacher is asked about them too.
    possible_answers: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        rows, splits = self.rows, Counter(row.split for row in self.with_unlabelled)
        parts = [
            ", ".join(f"{count:,} {split}" for split, count in splits.items()) + " rows",
            counted(len({row.image_key for row in self.with_unlabelled}), "image"),
            counted(len({row.question for row in rows}), "question"),
            counted(len({row.answer for row in rows}), "answer"),
        ]
        return f"<Task {self.folder}: {'; '.join(parts) if splits else 'no rows'}>"

    @property
    def with_unlabelled(self) -> list[Row]:
        return [*self.rows, *self.unlabelled]

    def labelled_only(self) -> "Task":
        """The task without its unlabelled frames, for a use in which they cannot leak."""
        return replace(self, unlabelled=[], left_out=[])

    @property
    def split_record(self) -> SplitRecord:
        return SplitRecord(self.how_split, overlap_within(self.with_unlabelled))

    def split(self, name: str) -> list[Row]:
        """The rows of one split, or of `all`, in the task's order. There is at least one."""
        rows = [row for row in self.rows if name in (row.split, "all")]
        if not rows:
            remedy = self.obstacle or "Add some, or mark some in a `split` column."
            raise LogitbankError(f"{self.folder} has no {name} rows. {remedy}")
        return rows

    def answers(self) -> list[str]:
        """The training rows' answers. Nothing from the other splits may leak into a model."""
        return sorted({row.answer for row in self.split("train")})


def origin(folder: Path, split: str) -> str:
    """The name under which the bank notes a split's cells, so that they can be retired."""
    return f"{digest(str(folder.resolve()))}/{_retired_with(split)}"


def origin_of(rows: Sequence[Row]) -> str:
    splits = {_retired_with(row.split) for row in rows}
    return origin(rows[0].folder, splits.pop() if len(splits) == 1 else "all")


def _retired_with(split: str) -> str:
    return "train" if split == UNLABELLED else split


def set_without_images(folder: Path) -> str | None:
    """The name of the published set, if the task was imported without its images."""
    return source_note(folder).get("set_without_images")


def source_note(folder: Path) -> dict[str, Any]:
    note = read_json(folder / SOURCE_NOTE) if (folder / SOURCE_NOTE).is_file() else None
    return note if isinstance(note, dict) else {}


def declares_overlap(folder: Path) -> bool:
    """Whether the task's splits may overlap: by its note, or as an unexamined published set."""
    note = source_note(folder)
    unexamined = "unmatched" in note and "overlap" not in note
    return unexamined or (folder / OVERLAP_NOTE).exists()


def require_images(folder: Path, remedy: str) -> None:
    if set_without_images(folder):
        raise LogitbankError(f"{folder} was imported without images. {remedy}")


def read_task(
    folder: Path | str,
    bank: Bank | None = None,
    needs_answers: bool = True,
    images: "ImageKeys | None" = None,
) -> Task:
    """A task with no problem in any row or image. With a bank, known images are not read again."""
    task = scan_task(folder, bank, needs_answers, images=images)
    if task.problems:
        raise LogitbankError(list_problems(task))
    return task


def list_problems(task: Task, problems: Sequence[Problem] = ()) -> str:
    """The message that refuses a task, for the given problems or else for all that it has."""
    problems = problems or task.problems
    shown = [f"  {problem}" for problem in problems[:PROBLEMS_SHOWN]]
    if (more := len(problems) - PROBLEMS_SHOWN) > 0:
        shown.append(f"  and {more:,} more, which `logitbank check --all` lists")
    return "\n".join([f"The task {task.folder} cannot be used:", *shown])


def scan_task(
    folder: Path | str,
    bank: Bank | None = None,
    needs_answers: bool = True,
    more_unlabelled: Sequence[Row] = (),
    images: "ImageKeys | None" = None,
) -> Task:
    """The rows that can be used, and every problem with the others.

    `more_unlabelled` shows what the task would be if those frames were added to it. Scans that
    share their `images` decode each image once.
    """
    task = Task(Path(folder).expanduser().resolve(), needs_answers=needs_answers)
    with bank.digests(task.folder) if bank else FileDigests(None) as digests:
        try:
            table, images = table_in(task.folder), images or ImageKeys(task.folder, digests)
            optional = (*cells.OPTIONAL, *(() if needs_answers else ("answer",)))
            required = [column for column in cells.REQUIRED if column not in optional]
            main = with_chosen_answers(list(read_table(table, required, optional)))
            beside = _unlabelled_table(task.folder)
            more = [Record(0, {"split": UNLABELLED, "group": r.group}) for r in more_unlabelled]
            records, sources = _with_sources(task, [*main, *beside, *more])
            images.read_ahead(cells.image_of(r.cells) for r in (*main, *beside) if not r.fault)
            for record in records[: len(main)]:
                task.problems += _add(task, record, images)
            for record in records[len(main) : len(main) + len(beside)]:
                # A bare line number would be taken for one of the main table.
                for problem in _add(task, record, images, numbered=False):
                    task.problems.append(
                        Problem(None, f"{UNLABELLED_TABLE}, {problem}", problem.kind)
                    )
            added = records[len(main) + len(beside) :]
            for row, record in zip(more_unlabelled, added, strict=True):
                task.unlabelled.append(replace(row, group=record.cells["group"]))
            _settle_split(task, sources, images, digests)
            if not task.listed_rows and (needs_answers or not task.unlabelled):
                kind = "labelled rows" if records else "rows"
                raise LogitbankError(f"{table} has no {kind}. Add one for each question.")
            if (count := len(task.listed_answers)) > MOST_ANSWERS:
                raise LogitbankError(
                    f"{table} has {count:,} different answers; the limit is {MOST_ANSWERS:,}. "
                    "Answers are classes, not free text."
                )
            task.possible_answers = _possible_answers(task)
        except MissingColumnError as error:
            remedy = "Rename the column, or use `logitbank import table` with --column."
            task.problems.append(Problem(None, f"{error.finding} {remedy}"))
        except LogitbankError as error:
            task.problems.append(Problem(None, str(error)))
    return task


def _possible_answers(task: Task) -> list[str]:
    if not (file := task.folder / POSSIBLE_ANSWERS).is_file():
        return []
    # Any line becomes a class, so one that could be several answers is not taken for one.
    answers = sorted(set(map(answer_name, listed_labels(file, task.listed_answers, ",;"))))
    if len(answers) > MOST_ANSWERS or max(map(len, answers)) > MOST_ANSWER_CHARACTERS:
        raise LogitbankError(
            f"{file} may list {MOST_ANSWERS:,} answers of up to {MOST_ANSWER_CHARACTERS} "
            f"characters. {LABELS_FORM}"
        )
    return answers


def _unlabelled_table(folder: Path) -> list[Record]:
    if not (table := folder / UNLABELLED_TABLE).is_file():
        return []
    records = list(read_table(table, ["image"], ["question", "split", "group"]))
    for record in records:
        if record.cells.get("split") and not cells.is_unlabelled(record.cells):
            raise LogitbankError(
                f"{table}, line {record.line}, has the split {record.cells['split']!r}, but every "
                "row of this table is unlabelled. Move the row to the main table."
            )
    return [record.with_cell("split", UNLABELLED) for record in records]


def _with_sources(task: Task, records: list[Record]) -> tuple[list[Record], SplitSources | None]:
    """The records with their splits and groups, or without if those are unclear: a task problem."""
    try:
        return with_splits_and_groups(records)
    except LogitbankError as error:
        task.problems.append(Problem(None, str(error)))
        return without_idle_split(records), None


def _settle_split(
    task: Task, sources: SplitSources | None, images: "ImageKeys", digests: FileDigests
) -> None:
    if not (sources and task.rows):
        task.rows, task.how_split = [], "No split was made."
        if task.needs_answers:
            task.unlabelled = []
        return
    settled = split_rows(task.rows, sources, digests, cache(images.of_file))
    if task.unlabelled:
        placed = place_frames(task.unlabelled, task.rows, settled.rows, sources, digests)
        task.unlabelled, task.left_out = placed
    task.rows, task.obstacle = settled.rows, settled.obstacle
    task.how_split = f"{settled.how} {source_note(task.folder).get(HOW_SPLIT, '')}".strip()
    task.marks_splits, task.declares_overlap = bool(sources.split), declares_overlap(task.folder)


def tables_in(folder: Path) -> list[Path]:
    """A task has one, and any other folder has none."""
    return sorted(path for path in folder.glob("[qQ][aA].*") if path.name.lower() in TABLES)


def table_in(folder: Path) -> Path:
    found = tables_in(folder)
    if not found:
        raise LogitbankError(f"There is no {folder / TABLES[0]}, nor {', '.join(TABLES[1:])}.")
    if len(found) > 1:
        raise LogitbankError(f"{folder} has both {found[0].name} and {found[1].name}. Keep one.")
    return found[0]


class ImageKeys:
    """The keys, signatures and sizes of a folder's images. One in `digests` is not opened."""

    _KIND = "sized image", READING_VERSION, SIGNATURE_VERSION

    def __init__(self, folder: Path, digests: FileDigests) -> None:
        self._folder, self._digests, self._set = folder, digests, set_without_images(folder)
        self._known: dict[str, list[str]] = {}

    def read_ahead(self, images: Iterable[str]) -> None:
        """Decode the new ones on all the cores. One at fault is refused when it is asked about."""

        def describe(image: str) -> None:
            with suppress(LogitbankError):
                self._described(image)

        unknown = () if self._set else (i for i in dict.fromkeys(images) if i not in self._known)
        new = []
        for image in unknown:
            if os.path.isfile(path := self._folder / image):  # noqa: PTH113 - for overlong names
                if described := self._digests.recalled(path, *self._KIND):
                    self._known[image] = described.split()
                else:
                    new.append(image)
        on_cores(describe, new)

    def of(self, image: str) -> str:
        return self.with_signature(image)[0]

    def with_signature(self, image: str) -> tuple[str, str]:
        if not image:
            raise LogitbankError("the image is empty")
        if self._set:
            return digest([self._set, image]), ""
        key, signature, _, _ = self._described(image)
        return key, signature

    def size_of(self, image: str) -> tuple[int, int] | None:
        """The image's width and height, or None in a task without images."""
        if self._set:
            return None
        _, _, width, height = self._described(image)
        return int(width), int(height)

    def _described(self, image: str) -> list[str]:
        if image not in self._known:
            if not os.path.isfile(path := self._folder / image):  # noqa: PTH113 - for overlong names
                raise LogitbankError(f"the image {image} is missing")
            self._known[image] = self._digests.remembered(path, _description, *self._KIND).split()
        return self._known[image]

    def of_file(self, image: str) -> str:
        """The key of the file's bytes, so a drawn split never moves with how pixels are read."""
        key = self.of(image)
        return key if self._set else self._digests.of(self._folder / image)[:KEY_LENGTH]


def with_signatures(rows: Sequence[Row], digests: FileDigests) -> list[Row]:
    """The rows, with a signature for each that lacks one and whose image is still in its place."""
    images = {folder: ImageKeys(folder, digests) for folder in {row.folder for row in rows}}

    def signed(row: Row) -> Row:
        with suppress(LogitbankError):
            key, signature = images[row.folder].with_signature(row.image)
            if key == row.image_key:
                return replace(row, signature=signature)
        return row

    return [row if row.signature else signed(row) for row in rows]


def _description(file: Path) -> str:
    image, key = read_image(file)
    return f"{key} {signature_of(image)} {image.width} {image.height}"


def _add(task: Task, record: Record, images: ImageKeys, numbered: bool = True) -> list[Problem]:
    """Add the record's row to the task, or return what is wrong with it."""
    is_unlabelled = cells.is_unlabelled(record.cells)
    if not is_unlabelled:
        task.listed_rows += 1
    if record.fault:
        return [Problem.at(record, MALFORMED, record.fault)]
    problems: list[Problem] = []

    def read(column: str, reader: Callable[[dict[str, str]], Value]) -> Value | None:
        try:
            return reader(record.cells)
        except LogitbankError as error:
            problems.append(Problem.at(record, faulty(column), str(error)))
            return None

    image, group = cells.image_of(record.cells), tidy(record.cells.get("group", ""))
    key, signature = read("image", lambda _: images.with_signature(image)) or ("", "")
    new_row = partial(
        Row,
        task.folder,
        image,
        group=group,
        line=record.line if numbered else None,
        unit=record.unit,
        signature=signature,
        size=images.size_of(image) if key else None,
    )
    if is_unlabelled:
        asked = read("question", cells.question_of) if record.cells.get("question") else ""
        if key and asked is not None:
            task.unlabelled.append(new_row(key, asked, "", UNLABELLED))
        return problems
    question = read("question", cells.question_of)
    has_answer = task.needs_answers or record.cells.get("answer")
    answer = read("answer", cells.answer_of) if has_answer else ""
    also = read("answer", cells.also_accepted_of) or ()
    split = read("split", cells.split_of) or ""
    box = read("box", cells.box_of)
    if answer:
        task.listed_answers[answer] += 1
    if key and question and answer is not None and not problems:
        new_row = partial(new_row, type=cells.type_of(record.others), id=cells.id_of(record.others))
        task.rows.append(new_row(key, question, answer, split, box=box, also_accepted=also))
    return problems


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
    """Refuse to replace anything but a task that we wrote and that nobody has edited since."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if source_note(out).get("contents") != _contents(out):
        raise LogitbankError(f"{out} holds files of yours, or edits. Choose another --out.")


def write_rows(folder: Path, rows: Sequence[Mapping[str, object]], file: str = "qa.csv") -> None:
    """Write a task's table, without the optional columns that no row fills."""
    columns = [name for name in rows[0] if name in REQUIRED or any(row[name] != "" for row in rows)]
    with (folder / file).open("w", newline="", encoding="utf-8") as stream:
        table = csv.writer(stream, lineterminator="\n")
        table.writerow(map(guarded, columns))
        table.writerows([guarded(row[name]) for name in columns] for row in rows)


def _contents(folder: Path) -> str:
    files = checksums(folder).items()
    return digest({k: v for k, v in files if k != SOURCE_NOTE and not is_litter(Path(k))})
