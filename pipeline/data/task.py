"""A task: a folder with qa.csv and the images that it names."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from logitbank.cache.bank import Bank
from logitbank.cache.digests import FileDigests
from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import KEY_LENGTH, digest
from logitbank.pipeline.data.images import open_image
from logitbank.pipeline.data.rows import SPLITS, Row, answer_name, tidy
from logitbank.pipeline.data.table import REQUIRED, read_table

SPLIT_NAMES = {
    **{split: split for split in SPLITS},
    **{"training": "train", "valid": "val", "validation": "val", "dev": "val", "testing": "test"},
}
DRAWN_SPLITS = 7 * ("train",) + ("val",) + 2 * ("test",)
PROBLEMS_SHOWN = 10


@dataclass(frozen=True)
class Task:
    folder: Path
    rows: Sequence[Row]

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


def read_task(folder: Path | str, bank: Bank | None = None) -> Task:
    """Read and check every row and image. With a bank, unchanged images are not read again."""
    folder = Path(folder).expanduser().resolve()
    table = folder / "qa.csv"
    if not table.is_file():
        raise LogitbankError(f"There is no {table}. A task is a folder with a qa.csv in it.")
    rows, problems = [], []
    image_keys: dict[str, str] = {}
    with bank.digests(folder) if bank else FileDigests(None) as digests:
        for line, cells in read_table(table):
            try:
                image = cells["image"].replace("\\", "/")
                cells |= {
                    "question": tidy(cells["question"]),
                    "answer": answer_name(cells["answer"]),
                }
                if empty := [name for name in REQUIRED if not cells[name]]:
                    raise LogitbankError(f"the {empty[0]} is empty")
                key = image_keys[image] = image_keys.get(image) or _image_key(
                    folder, image, digests
                )
                split = _split(cells, key)
                rows.append(Row(folder, image, key, cells["question"], cells["answer"], split))
            except LogitbankError as problem:
                problems.append(f"  line {line}: {problem}")
    if problems:
        more = len(problems) - PROBLEMS_SHOWN
        shown = problems[:PROBLEMS_SHOWN] + [f"  and {more} more"] * (more > 0)
        raise LogitbankError("\n".join([f"Mend or remove these rows of {table}:", *shown]))
    if not rows:
        raise LogitbankError(f"{table} has no rows. Add one for each question.")
    return Task(folder, rows)


def _image_key(folder: Path, image: str, digests: FileDigests) -> str:
    if not (folder / image).is_file():
        raise LogitbankError(f"the image {folder / image} is missing")
    return digests.of(folder / image, check=open_image)[:KEY_LENGTH]


def _split(cells: dict[str, str], image_key: str) -> str:
    if "split" not in cells:
        drawn = int(digest(tidy(cells.get("group", "")) or image_key), 16)
        return DRAWN_SPLITS[drawn % len(DRAWN_SPLITS)]
    if split := SPLIT_NAMES.get(cells["split"].lower()):
        return split
    raise LogitbankError(f"the split is {cells['split']!r}, and must be train, val or test")
