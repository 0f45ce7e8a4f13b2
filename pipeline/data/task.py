"""A task: a folder with a table of questions, and the images that it names."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from logitbank.cache.bank import Bank
from logitbank.cache.digests import FileDigests
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import read_json
from logitbank.cache.keys import KEY_LENGTH, digest
from logitbank.pipeline.data.images.stills import READING_VERSION, read_image
from logitbank.pipeline.data.problems import MALFORMED, Problem, faulty
from logitbank.pipeline.data.rows import MOST_ANSWERS, UNLABELLED, Row, tidy
from logitbank.pipeline.data.splits.draw import place_frames, split_rows
from logitbank.pipeline.data.splits.groups import Marks, with_marks, without_idle_split
from logitbank.pipeline.data.splits.likeness import SIGNATURE_VERSION, signature_of
from logitbank.pipeline.data.splits.overlap import SplitRecord, overlap_within
from logitbank.pipeline.data.splits.videos import SeriesJudge
from logitbank.pipeline.data.tables import cells
from logitbank.pipeline.data.tables.choices import with_chosen_answers
from logitbank.pipeline.data.tables.table import MissingColumnError, Record, read_table

TABLES = ("qa.csv", "qa.tsv", "qa.jsonl", "qa.json", "qa.xlsx", "qa.parquet")
# An optional second table, all of whose rows are unlabelled.
UNLABELLED_TABLE = "unlabelled.csv"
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


@dataclass
class Task:
    folder: Path
    rows: list[Row] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    # Of every labelled row in the table, also those that have a problem.
    listed_answers: Counter[str] = field(default_factory=Counter)
    listed_rows: int = 0
    marks_splits: bool = False
    how_split: str = SplitRecord.how
    # Why no fair split could be drawn, if none could.
    obstacle: str = ""
    declares_overlap: bool = False
    # What is left of a frozen step's task, which can no longer be edited.
    frozen: bool = False
    needs_answers: bool = True
    # Frames to ask teachers about. They have no answer, may have no question, and are not `rows`.
    unlabelled: list[Row] = field(default_factory=list)
    # The unlabelled frames of videos that a drawn split holds out. Nothing uses them.
    left_out: list[Row] = field(default_factory=list)

    @property
    def with_unlabelled(self) -> list[Row]:
        return [*self.rows, *self.unlabelled]

    def labelled_only(self) -> "Task":
        """For a use that learns nothing from unlabelled frames, so that they cannot leak."""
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
        """The training rows' answers: nothing from the other splits may leak into a model."""
        return sorted({row.answer for row in self.split("train")})


def origin(folder: Path, split: str) -> str:
    """How the bank marks where cells came from, so that they can be retired."""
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
    """A published set whose import did not look for overlap is taken as it was published."""
    note = source_note(folder)
    unexamined = "unmatched" in note and "overlap" not in note
    return unexamined or (folder / OVERLAP_NOTE).exists()


def require_images(folder: Path, remedy: str) -> None:
    if set_without_images(folder):
        raise LogitbankError(f"{folder} was imported without images. {remedy}")


def read_task(folder: Path | str, bank: Bank | None = None, needs_answers: bool = True) -> Task:
    """A task with no problem in any row or image. With a bank, known images are not read again."""
    task = scan_task(folder, bank, needs_answers)
    if task.problems:
        raise LogitbankError(list_problems(task))
    return task


def list_problems(task: Task, problems: Sequence[Problem] = ()) -> str:
    """Those given, or else the task's own."""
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
) -> Task:
    """The rows that can be used, and every problem with the others.

    `more_unlabelled` shows what the task would be if those frames were added to it.
    """
    task = Task(Path(folder).expanduser().resolve(), needs_answers=needs_answers)
    with bank.digests(task.folder) if bank else FileDigests(None) as digests:
        try:
            table, images = table_in(task.folder), ImageKeys(task.folder, digests)
            optional = (*cells.OPTIONAL, *(() if needs_answers else ("answer",)))
            required = [column for column in cells.REQUIRED if column not in optional]
            main = with_chosen_answers(list(read_table(table, required, optional)))
            beside = _unlabelled_table(task.folder)
            more = [Record(0, {"split": UNLABELLED, "group": r.group}) for r in more_unlabelled]
            records, marks = _marked(task, [*main, *beside, *more])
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
            _settle_split(task, marks, images, bank)
            if not task.listed_rows and (needs_answers or not task.unlabelled):
                kind = "labelled rows" if records else "rows"
                raise LogitbankError(f"{table} has no {kind}. Add one for each question.")
            if (count := len(task.listed_answers)) > MOST_ANSWERS:
                raise LogitbankError(
                    f"{table} has {count:,} different answers; the limit is {MOST_ANSWERS:,}. "
                    "Answers are classes, not free text."
                )
        except MissingColumnError as error:
            remedy = "Rename the column, or use `logitbank import table` with --column."
            task.problems.append(Problem(None, f"{error.finding} {remedy}"))
        except LogitbankError as error:
            task.problems.append(Problem(None, str(error)))
    return task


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
    return [replace(record, cells={**record.cells, "split": UNLABELLED}) for record in records]


def _marked(task: Task, records: list[Record]) -> tuple[list[Record], Marks | None]:
    """Marks that are ambiguous are one problem more, so that the rows are still checked."""
    try:
        return with_marks(records)
    except LogitbankError as error:
        task.problems.append(Problem(None, str(error)))
        return without_idle_split(records), None


def _settle_split(task: Task, marks: Marks | None, images: "ImageKeys", bank: Bank | None) -> None:
    if not (marks and task.rows):
        task.rows, task.how_split = [], "No split was made."
        if task.needs_answers:
            task.unlabelled = []
        return
    judge = SeriesJudge(bank.memo(task.folder, "sequences") if bank else None)
    settled = split_rows(task.rows, marks, judge, cache(images.of_file))
    if task.unlabelled:
        placed = place_frames(task.unlabelled, task.rows, settled.rows, marks, judge)
        task.unlabelled, task.left_out = placed.kept, placed.left_out
    if bank and bank.writable:
        judge.save()
    task.rows, task.obstacle = settled.rows, settled.obstacle
    task.how_split = f"{settled.how} {source_note(task.folder).get(HOW_SPLIT, '')}".strip()
    task.marks_splits, task.declares_overlap = bool(marks.split), declares_overlap(task.folder)


def table_in(folder: Path) -> Path:
    found = sorted(path for path in folder.glob("[qQ][aA].*") if path.name.lower() in TABLES)
    if not found:
        raise LogitbankError(f"There is no {folder / TABLES[0]}, nor {', '.join(TABLES[1:])}.")
    if len(found) > 1:
        raise LogitbankError(f"{folder} has both {found[0].name} and {found[1].name}. Keep one.")
    return found[0]


class ImageKeys:
    """The keys and signatures of a folder's images. One that `digests` knows is not opened."""

    def __init__(self, folder: Path, digests: FileDigests) -> None:
        self._folder, self._digests, self._set = folder, digests, set_without_images(folder)
        self._known: dict[str, tuple[str, str]] = {}

    def of(self, image: str) -> str:
        return self.with_signature(image)[0]

    def with_signature(self, image: str) -> tuple[str, str]:
        if not image:
            raise LogitbankError("the image is empty")
        if self._set:
            return digest([self._set, image]), ""
        if image not in self._known:
            if not os.path.isfile(path := self._folder / image):  # noqa: PTH113 - for overlong names
                raise LogitbankError(f"the image {image} is missing")
            kind = "image", READING_VERSION, SIGNATURE_VERSION
            key, signature = self._digests.remembered(path, _key_and_signature, *kind).split()
            self._known[image] = key, signature
        return self._known[image]

    def of_file(self, image: str) -> str:
        """The same whichever way the pixels are read, so a split drawn from it never moves."""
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


def _key_and_signature(file: Path) -> str:
    image, key = read_image(file)
    return f"{key} {signature_of(image)}"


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
