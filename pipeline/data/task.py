"""A task: a folder with a table of questions, and the images that it names."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from logitbank.cache.bank import Bank
from logitbank.cache.digests import FileDigests
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import read_json
from logitbank.cache.keys import KEY_LENGTH, digest
from logitbank.pipeline.data import cells, limits
from logitbank.pipeline.data.images import open_image
from logitbank.pipeline.data.rows import Row, tidy
from logitbank.pipeline.data.splits import SplitRecord, overlap_within
from logitbank.pipeline.data.table import Record, read_table

TABLES = ("qa.csv", "qa.tsv", "qa.jsonl", "qa.json", "qa.xlsx", "qa.parquet")
# In a task that `import` or `generate-qa` wrote.
SOURCE_NOTE = "source.json"
PROBLEMS_SHOWN = 20
Value = TypeVar("Value")


@dataclass(frozen=True)
class Problem:
    line: int | None
    message: str

    def __str__(self) -> str:
        return f"line {self.line}: {self.message}" if self.line else self.message


@dataclass
class Task:
    folder: Path
    rows: list[Row] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    # Of every row in the table, also those that have a problem.
    listed_answers: Counter[str] = field(default_factory=Counter)
    listed_rows: int = 0
    marks_splits: bool = False

    @property
    def split_record(self) -> SplitRecord:
        how = "The column `split` gives the split." if self.marks_splits else "The split was drawn."
        return SplitRecord(how, overlap_within(self.rows))

    def split(self, name: str) -> list[Row]:
        """The rows of one split, or of `all`, in the task's order. There is at least one."""
        rows = [row for row in self.rows if name in (row.split, "all")]
        if not rows:
            raise LogitbankError(
                f"{self.folder} has no {name} rows. Add some, or mark some in a `split` column."
            )
        return rows

    def answers(self) -> list[str]:
        """The training rows' answers: nothing from the other splits may leak into a model."""
        return sorted({row.answer for row in self.split("train")})


def origin(folder: Path, split: str) -> str:
    """How the bank marks where cells came from, so that they can be retired."""
    return f"{digest(str(folder.resolve()))}/{split}"


def origin_of(rows: Sequence[Row]) -> str:
    splits = {row.split for row in rows}
    return origin(rows[0].folder, splits.pop() if len(splits) == 1 else "all")


def set_without_images(folder: Path) -> str | None:
    """The name of the published set, if the task was imported without its images."""
    note = read_json(folder / SOURCE_NOTE) if (folder / SOURCE_NOTE).is_file() else None
    return note.get("set_without_images") if isinstance(note, dict) else None


def require_images(folder: Path, remedy: str) -> None:
    if set_without_images(folder):
        raise LogitbankError(f"{folder} was imported without images. {remedy}")


def read_task(folder: Path | str, bank: Bank | None = None) -> Task:
    """A task with no problem in any row or image. With a bank, known images are not read again."""
    task = scan_task(folder, bank)
    if task.problems:
        raise LogitbankError(list_problems(task))
    return task


def list_problems(task: Task) -> str:
    shown = [f"  {problem}" for problem in task.problems[:PROBLEMS_SHOWN]]
    if (more := len(task.problems) - PROBLEMS_SHOWN) > 0:
        shown.append(f"  and {more:,} more, which `logitbank check` lists")
    return "\n".join([f"The task {task.folder} cannot be used:", *shown])


def scan_task(folder: Path | str, bank: Bank | None = None) -> Task:
    """The rows that can be used, and every problem with the others."""
    task = Task(Path(folder).expanduser().resolve())
    with bank.digests(task.folder) if bank else FileDigests(None) as digests:
        try:
            table, images = _table_in(task.folder), ImageKeys(task.folder, digests)
            for record in read_table(table, cells.REQUIRED, cells.OPTIONAL):
                _add(task, record, images)
            if not task.listed_rows:
                raise LogitbankError(f"{table} has no rows. Add one for each question.")
            if (count := len(task.listed_answers)) > limits.ANSWERS:
                raise LogitbankError(
                    f"{table} has {count:,} different answers; the limit is {limits.ANSWERS:,}. "
                    "Answers are classes, not free text."
                )
        except LogitbankError as error:
            task.problems.append(Problem(None, str(error)))
    return task


def _table_in(folder: Path) -> Path:
    found = sorted(path for path in folder.glob("[qQ][aA].*") if path.name.lower() in TABLES)
    if not found:
        raise LogitbankError(f"There is no {folder / TABLES[0]}, nor {', '.join(TABLES[1:])}.")
    if len(found) > 1:
        raise LogitbankError(f"{folder} has both {found[0].name} and {found[1].name}. Keep one.")
    return found[0]


class ImageKeys:
    def __init__(self, folder: Path, digests: FileDigests) -> None:
        self._folder, self._digests, self._set = folder, digests, set_without_images(folder)
        self._keys: dict[str, str] = {}

    def of(self, image: str) -> str:
        if not image:
            raise LogitbankError("the image is empty")
        if self._set:
            return digest([self._set, image])
        if image not in self._keys:
            if not os.path.isfile(path := self._folder / image):  # noqa: PTH113 - for overlong names
                raise LogitbankError(f"the image {image} is missing")
            self._keys[image] = self._digests.of(path, check=open_image)[:KEY_LENGTH]
        return self._keys[image]


def _add(task: Task, record: Record, images: ImageKeys) -> None:
    task.listed_rows += 1
    if record.fault:
        task.problems.append(Problem(record.line, record.fault))
        return
    before, image = len(task.problems), record.cells["image"].replace("\\", "/")

    def read(reader: Callable[[dict[str, str]], Value]) -> Value | None:
        try:
            return reader(record.cells)
        except LogitbankError as error:
            task.problems.append(Problem(record.line, str(error)))
            return None

    key, question = read(lambda _: images.of(image)), read(cells.question_of)
    answer, split, box = read(cells.answer_of), read(cells.split_of), read(cells.box_of)
    if answer:
        task.listed_answers[answer] += 1
    if key and question and answer and len(task.problems) == before:
        group = tidy(record.cells.get("group", ""))
        task.marks_splits = bool(split)
        split = split or cells.drawn_split(group or key)
        task.rows.append(
            Row(task.folder, image, key, question, answer, split, group, box, record.line)
        )
