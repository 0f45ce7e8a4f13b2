"""A prepared task: each split's rows apart, and the totals that outlive them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import read_sealed, write_sealed
from logitbank.cache.keys import file_digest
from logitbank.pipeline.data.rows import (
    SPLITS,
    UNLABELLED,
    Row,
    answer_name,
    counts_by_name,
    grouped,
    in_split,
)
from logitbank.pipeline.data.scores import Floor
from logitbank.pipeline.data.splits.overlap import SplitRecord, overlap_within
from logitbank.pipeline.data.task import Task

FORMAT_VERSION = 1
COLUMNS = ("image", "image_key", "question", "answer")
# The columns that later releases added, each with its value in a file that lacks it.
LATER_COLUMNS = {"group": "", "group_inferred": False, "type": "", "also_accepted": (), "id": ""}
LATER_COLUMNS |= {"box": None, "size": None}


class Prepared:
    """The files that `prepare` writes for one task."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.totals_file = folder / "totals.json"
        self.floors_file = folder / "floors.json"
        # Beside the training rows, so that it goes when they are retired.
        self.unlabelled_file = self.rows_file("train").with_name("unlabelled.json")

    def rows_file(self, split: str) -> Path:
        return self.folder / split / "rows" / "rows.json"

    def write(self, task: Task) -> None:
        floor = Floor.of(task.split("train"))
        splits = {name: in_split(task.rows, name) for name in SPLITS}
        for name, rows in splits.items():
            # Beside held-out rows, so that no later step needs the training rows for the floor.
            asked = sorted({row.question for row in rows if name != "train"} & {*floor.by_question})
            counts = {text: dict(sorted(floor.by_question[text].items())) for text in asked}
            _write_rows(self.rows_file(name), rows, training_answers=counts)
        if task.unlabelled:
            _write_rows(self.unlabelled_file, task.unlabelled)
        else:
            self.unlabelled_file.unlink(missing_ok=True)
        totals: dict[str, Any] = {"answers": dict(sorted(floor.answers.items()))}
        totals |= {"split": asdict(task.split_record), "sizes": _sizes_of(task.with_unlabelled)}
        totals["declares_overlap"] = task.declares_overlap
        if task.possible_answers:
            totals["possible_answers"] = task.possible_answers
        write_sealed(self.totals_file, totals, FORMAT_VERSION)
        floors = {name: floor.scores(splits[name]) for name in SPLITS[1:]}
        write_sealed(self.floors_file, floors, FORMAT_VERSION)

    def rows(self, split: str, images: Path = Path()) -> list[Row]:
        """One split's rows. `images` is the task's folder, for callers that will open them."""
        return self._rows_in(self.rows_file(split), split, images)

    def unlabelled(self, images: Path = Path()) -> list[Row]:
        file = self.unlabelled_file
        return self._rows_in(file, UNLABELLED, images) if file.exists() else []

    def _rows_in(self, file: Path, split: str, images: Path) -> list[Row]:
        return list(_parsed_rows(file, file_digest(_required(file)), split, images))

    def answer_counts(self) -> Counter[str]:
        return counts_by_name(self._read(self.totals_file)["answers"])

    def possible_answers(self) -> list[str]:
        return self._read(self.totals_file).get("possible_answers", [])

    def split_record(self) -> SplitRecord:
        """How the task was split. Release 0.1.0 kept no record, so the rows left then tell."""
        if recorded := self._read(self.totals_file).get("split"):
            return SplitRecord(**recorded)
        return SplitRecord(overlap=overlap_within(self._rows_left()))

    def sizes(self) -> dict[str, dict[str, int]]:
        """The counts of rows, images and groups by split: as written, or else of the rows left."""
        return self._read(self.totals_file).get("sizes") or _sizes_of(self._rows_left())

    def floor_with(self, splits: Sequence[str]) -> Floor:
        """The floor for the questions of these held-out splits. It reads no training row."""
        floor = Floor(self.answer_counts())
        for split in splits:
            if (kept := self._read(self.rows_file(split)).get("training_answers")) is None:
                # Release 0.1.0 kept only the guesses.
                guesses = (self.floor(split) or {}).get("predictions", [])
                pairs = zip(self.rows(split), guesses, strict=True)
                kept = {row.question: {guess: 1} for row, guess in pairs}
            floor.by_question |= {text: counts_by_name(counts) for text, counts in kept.items()}
        return floor

    def _rows_left(self) -> list[Row]:
        return [row for s in SPLITS if self.rows_file(s).exists() for row in self.rows(s)]

    def declares_overlap(self) -> bool:
        return self._read(self.totals_file).get("declares_overlap", False)

    def floor(self, split: str) -> dict[str, Any] | None:
        return self._read(self.floors_file)[split]

    def _read(self, file: Path) -> dict[str, Any]:
        return read_sealed(_required(file), FORMAT_VERSION)


def _required(file: Path) -> Path:
    if not file.exists():
        raise LogitbankError(f"{file} is missing. Run `logitbank prepare` or `dvc repro`.")
    return file


@lru_cache(maxsize=8)
def _parsed_rows(file: Path, _digest: str, split: str, images: Path) -> tuple[Row, ...]:
    """The rows in a file, cached by its digest because a stage asks for them many times."""
    columns = read_sealed(file, FORMAT_VERSION)
    count = len(columns["image"])
    columns = {name: [value] * count for name, value in LATER_COLUMNS.items()} | columns
    # A frozen step may have been prepared when `yes.` was an answer apart from `yes`.
    columns["answer"] = list(map(answer_name, columns["answer"]))
    columns["also_accepted"] = [
        tuple(sorted({*map(answer_name, others)} - {answer}))
        for answer, others in zip(columns["answer"], columns["also_accepted"], strict=True)
    ]
    for name in ("box", "size"):
        columns[name] = [numbers and tuple(numbers) for numbers in columns[name]]
    signatures = columns.get("signatures", {})
    columns["signature"] = [signatures.get(key, "") for key in columns["image_key"]]
    names = [*COLUMNS, *LATER_COLUMNS, "signature"]
    return tuple(
        Row(images, split=split, **dict(zip(names, cells, strict=True)))
        for cells in zip(*(columns[name] for name in names), strict=True)
    )


def _write_rows(file: Path, rows: Sequence[Row], **more: object) -> None:
    columns = {name: [getattr(row, name) for row in rows] for name in (*COLUMNS, *LATER_COLUMNS)}
    # By these, a later task is compared with test images that have been deleted.
    signatures = {row.image_key: row.signature for row in rows}
    write_sealed(file, columns | {"signatures": signatures} | more, FORMAT_VERSION)


def _sizes_of(rows: Sequence[Row]) -> dict[str, dict[str, int]]:
    by_split = grouped(rows, lambda row: row.split)
    return {
        split: {
            "rows": len(members),
            "images": len({row.image_key for row in members}),
            "groups": len({row.group for row in members} - {""}),
        }
        for split in (*SPLITS, UNLABELLED)
        if (members := by_split.get(split))
    }
