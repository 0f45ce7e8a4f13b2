"""A prepared task: each split's rows apart, and the totals that outlive them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import read_sealed, write_sealed
from logitbank.pipeline.data.rows import SPLITS, UNLABELLED, Row, grouped, in_split, scores_on
from logitbank.pipeline.data.splits import SplitRecord, overlap_within
from logitbank.pipeline.data.task import Task

FORMAT_VERSION = 1
COLUMNS = ("image", "image_key", "question", "answer")
# With the value that each has in a file that lacks it.
LATER_COLUMNS = {"group": "", "group_inferred": False, "type": "", "also_accepted": ()}


class Prepared:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.totals_file = folder / "totals.json"
        self.floors_file = folder / "floors.json"
        # Beside the training rows, so that it goes when they are retired.
        self.unlabelled_file = self.rows_file("train").with_name("unlabelled.json")

    def rows_file(self, split: str) -> Path:
        return self.folder / split / "rows" / "rows.json"

    def write(self, task: Task) -> None:
        training = task.split("train")
        splits = {name: in_split(task.rows, name) for name in SPLITS}
        for name, rows in splits.items():
            _write_rows(self.rows_file(name), rows)
        if task.unlabelled:
            _write_rows(self.unlabelled_file, task.unlabelled)
        else:
            self.unlabelled_file.unlink(missing_ok=True)
        counts = dict(sorted(Counter(row.answer for row in training).items()))
        totals: dict[str, Any] = {"answers": counts, "split": asdict(task.split_record)}
        totals["declares_overlap"] = task.declares_overlap
        write_sealed(self.totals_file, totals, FORMAT_VERSION)
        floors = {name: question_only_scores(training, splits[name]) for name in SPLITS[1:]}
        write_sealed(self.floors_file, floors, FORMAT_VERSION)

    def rows(self, split: str, images: Path = Path()) -> list[Row]:
        """`images` is the task's folder, for callers that will open them."""
        return self._rows_in(self.rows_file(split), split, images)

    def unlabelled(self, images: Path = Path()) -> list[Row]:
        file = self.unlabelled_file
        return self._rows_in(file, UNLABELLED, images) if file.exists() else []

    def _rows_in(self, file: Path, split: str, images: Path) -> list[Row]:
        columns = self._read(file)
        count = len(columns["image"])
        columns = {name: [value] * count for name, value in LATER_COLUMNS.items()} | columns
        columns["also_accepted"] = map(tuple, columns["also_accepted"])
        names = [*COLUMNS, *LATER_COLUMNS]
        return [
            Row(images, split=split, **dict(zip(names, cells, strict=True)))
            for cells in zip(*(columns[name] for name in names), strict=True)
        ]

    def answer_counts(self) -> Counter[str]:
        return Counter(self._read(self.totals_file)["answers"])

    def split_record(self) -> SplitRecord:
        """Where none was written, the overlap is that of the rows that have not been retired."""
        if recorded := self._read(self.totals_file).get("split"):
            return SplitRecord(**recorded)
        left = [split for split in SPLITS if self.rows_file(split).exists()]
        return SplitRecord(overlap=overlap_within([row for s in left for row in self.rows(s)]))

    def declares_overlap(self) -> bool:
        return self._read(self.totals_file).get("declares_overlap", False)

    def floor(self, split: str) -> dict[str, Any] | None:
        return self._read(self.floors_file)[split]

    def _read(self, file: Path) -> dict[str, Any]:
        if not file.exists():
            raise LogitbankError(f"{file} is missing. Run `logitbank prepare` or `dvc repro`.")
        return read_sealed(file, FORMAT_VERSION)


def _write_rows(file: Path, rows: Sequence[Row]) -> None:
    columns = {name: [getattr(row, name) for row in rows] for name in (*COLUMNS, *LATER_COLUMNS)}
    write_sealed(file, columns, FORMAT_VERSION)


def question_only_scores(training: Sequence[Row], held_out: Sequence[Row]) -> dict[str, Any] | None:
    """The floor: the scores of giving each question its commonest training answer."""
    asked = grouped(training, lambda row: row.question)
    guesses = {question: _commonest_answer(rows) for question, rows in asked.items()}
    otherwise = _commonest_answer(training)
    predicted = [guesses.get(row.question, otherwise) for row in held_out]
    return {**scores_on(held_out, predicted), "predictions": predicted} if held_out else None


def _commonest_answer(rows: Sequence[Row]) -> str:
    counts = Counter(row.answer for row in rows)
    return min(counts, key=lambda answer: (-counts[answer], answer))
