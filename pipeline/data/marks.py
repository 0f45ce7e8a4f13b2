"""The split and the groups that a table gives, under whatever names."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from logitbank.pipeline.data.cells import OPTIONAL, is_unlabelled
from logitbank.pipeline.data.group_columns import given_groups, groups_beside, in_one_spelling
from logitbank.pipeline.data.split_columns import given_splits
from logitbank.pipeline.data.table import Record


@dataclass(frozen=True)
class Marks:
    """Where the split and the groups come from. Empty if from nowhere."""

    split: str = ""  # in words, such as "the column `fold`"
    group_column: str = ""

    @property
    def group(self) -> str:
        """In words, as `split` is."""
        return f"the column `{self.group_column}`" if self.group_column else ""


def with_marks(records: Sequence[Record]) -> tuple[list[Record], Marks]:
    """The records with `split` and `group` cells. Columns with those very names always count.

    Unlabelled records have no say in where the marks come from.
    """
    records = without_idle_split(records)
    frames = [record for record in records if is_unlabelled(record.cells)]
    labelled = [record for record in records if not is_unlabelled(record.cells)]
    labelled, marks = _with_marks(labelled)
    if frames and labelled:
        frames = _filled(frames, "group", groups_beside(labelled, frames, marks.group_column))
    marked = {True: iter(frames), False: iter(labelled)}
    return [next(marked[is_unlabelled(record.cells)]) for record in records], marks


def without_idle_split(records: Sequence[Record]) -> list[Record]:
    """A column `split` that marks only the unlabelled rows gives the others no split."""
    marked = [record for record in records if record.cells.get("split")]
    if not (marked and all(is_unlabelled(record.cells) for record in marked)):
        return list(records)
    return [r if is_unlabelled(r.cells) else _without(r, "split") for r in records]


def _with_marks(records: Sequence[Record]) -> tuple[list[Record], Marks]:
    sound = [record for record in records if _is_whole(record)]
    if not sound:
        return list(records), Marks()
    split, column = "", ""
    if "split" in sound[0].cells:
        split = "the column `split`"
    elif given := given_splits(sound):
        split, splits = given
        sound = _filled(sound, "split", splits)
    cells = [record.cells.get("group", "") for record in sound]
    named = in_one_spelling(cells)
    if any(named):
        column = "group"
    elif given := given_groups(sound):
        column, named = given
    if named != cells:
        sound = _filled(sound, "group", named)
    marked = iter(sound)
    return [next(marked) if _is_whole(r) else r for r in records], Marks(split, column)


def _is_whole(record: Record) -> bool:
    """Other rows, such as a line of totals, are refused for what they lack, and tell nothing."""
    required = (cell for name, cell in record.cells.items() if name not in OPTIONAL)
    return not record.fault and all(required)


def _without(record: Record, name: str) -> Record:
    return replace(record, cells={own: cell for own, cell in record.cells.items() if own != name})


def _filled(records: list[Record], name: str, values: list[str]) -> list[Record]:
    pairs = zip(records, values, strict=True)
    return [replace(record, cells={**record.cells, name: value}) for record, value in pairs]
