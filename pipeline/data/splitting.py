"""Giving each row its group and its split, where the table leaves them open."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from logitbank.cache.keys import digest
from logitbank.pipeline.data.group_columns import is_divided, is_plain, level, values_by
from logitbank.pipeline.data.marks import Marks
from logitbank.pipeline.data.rows import SPLITS, Row, in_split
from logitbank.pipeline.data.sequences import SeriesJudge, find_sequences, names_in_paths
from logitbank.pipeline.data.text import counted

DRAWN_SPLITS = 7 * ("train",) + ("val",) + 2 * ("test",)
# With more of the images than this in one sequence, the rest is too little to train or test on.
LARGEST_SHARE = 0.9
ASK_FOR_GROUP = (
    "Add a column `group` that names each row's video or patient (for unrelated images, copy the "
    "column `image`), or a column `split`."
)


@dataclass(frozen=True)
class Splitting:
    rows: list[Row]
    how: str
    # Why no fair split can be drawn. All rows are then training rows, and none can be scored.
    obstacle: str = ""


def split_rows(
    rows: Sequence[Row], marks: Marks, judge: SeriesJudge, file_key: Callable[[str], str]
) -> Splitting:
    """`rows` have an empty split, or an empty group, where the table gives none.

    An image in no group is drawn by `file_key` of its name.
    """
    of_image = {row.image_key: row.group for row in rows if row.group}
    rows = [
        replace(row, group=of_image[row.image_key])
        if not row.group and row.image_key in of_image
        else row
        for row in rows
    ]
    is_loose = bool(marks.group) and not is_plain(marks.group_column)
    needs_names = is_loose or not all(row.group for row in rows)
    sequences = find_sequences(rows, judge) if needs_names else {}
    if is_loose and not marks.split and _adds_nothing(rows, sequences):
        rows, marks = [replace(row, group="") for row in rows], Marks()
    if marks.group_column not in ("", "group"):
        rows = _within_names(rows, marks.group_column)
    if marks.split or not marks.group:
        rows = _with_sequences(rows, sequences)
    groups = _groups_in_words(rows, marks)
    if marks.split:
        how = f"The split is given by {marks.split}, with {groups or 'no groups'}"
        return Splitting(list(rows), f"{how}{_shared_with_val(rows)}.")
    units = [row.group or file_key(row.image) for row in rows]
    splits = splits_by_group(set(units)) if groups else {u: drawn_split(u) for u in set(units)}
    drawn = [replace(row, split=splits[unit]) for row, unit in zip(rows, units, strict=True)]
    if obstacle := _obstacle(rows, marks, sequences):
        training = [replace(row, split="train") for row in rows]
        return Splitting(training, "No split could be drawn.", obstacle)
    by = f"over {groups}" if groups else "image by image, as no videos or patients were found"
    return Splitting(drawn, f"The split was drawn {by}.")


def drawn_split(group: str) -> str:
    return DRAWN_SPLITS[int(digest(group), 16) % len(DRAWN_SPLITS)]


def splits_by_group(groups: set[str]) -> dict[str, str]:
    """Each is drawn by itself, but a few videos must still give one to train on and one to test."""
    ordered = sorted(groups, key=digest)
    splits = {group: drawn_split(group) for group in ordered}
    for wanted in ("train", "test") if len(groups) > 1 else ("train",):
        if wanted not in splits.values():
            counts = Counter(splits.values())
            spare = (g for g in ordered if splits[g] == "val" or counts[splits[g]] > 1)
            splits[next(spare, ordered[0])] = wanted
    return splits


def _adds_nothing(rows: Sequence[Row], sequences: dict[str, str]) -> bool:
    """Whether the images' names already keep each group together."""
    units = [sequences.get(row.image_key, row.image_key) for row in rows]
    return not is_divided([row.group for row in rows], by=units)


def _within_names(rows: Sequence[Row], column: str) -> Sequence[Row]:
    """Groups such as clips give way to the video or patient that their paths name."""
    names = {
        key: match.string[: match.end()]
        for key, match in names_in_paths(rows).items()
        if level(match[0]) <= level(column)
    }
    groups = [row.group for row in rows]
    named = [names.get(row.image_key, "") for row in rows]
    if is_divided(groups, by=named):
        return rows  # The column is the coarser.
    parts = values_by(named, groups)
    wholes = {group: name for name, own in parts.items() if len(own) > 1 for group in own}
    return [
        replace(row, group=wholes[row.group], group_inferred=True) if row.group in wholes else row
        for row in rows
    ]


def _with_sequences(rows: Sequence[Row], sequences: dict[str, str]) -> list[Row]:
    """A frame in no group joins the one group of its sequence, or else the sequence is a group."""
    names = [sequences.get(row.image_key, "") for row in rows]
    given = values_by(names, [row.group for row in rows])
    groups = {name: joined.pop() for name, joined in given.items() if len(joined) == 1}
    return [
        replace(row, group=groups.get(name, name), group_inferred=True)
        if name and not row.group
        else row
        for row, name in zip(rows, names, strict=True)
    ]


def _obstacle(rows: Sequence[Row], marks: Marks, sequences: dict[str, str]) -> str:
    if loose := [row for row in rows if not row.group and row.image_key in sequences]:
        return (
            f"The image {loose[0].image} on {loose[0].where} is one frame of a sequence, but "
            f"has nothing in {marks.group}. Fill in its group, and that of the other frames "
            f"({len(loose):,} to mend)."
        )
    sizes = Counter({row.image_key: row.group or row.image_key for row in rows}.values())
    inferred = {row.group for row in rows if row.group_inferred}
    if marks.group and len(sizes) == 1 and not inferred:
        return (
            f"Every row has the same value in {marks.group}, so none can be held out for testing. "
            "Add another video or patient, or a column `split`."
        )
    ((largest, size),) = sizes.most_common(1)
    if largest in inferred and size > LARGEST_SHARE * sizes.total():
        return (
            f"The images named like {largest} are evidently frames of one sequence, and a "
            f"split drawn among them would test on what it trains on. {ASK_FOR_GROUP}"
        )
    return ""


def _groups_in_words(rows: Sequence[Row], marks: Marks) -> str:
    if not (count := len({row.group for row in rows} - {""})):
        return ""
    source = f"from {marks.group}" if marks.group else "inferred from the images' names and content"
    if marks.group and any(row.group_inferred for row in rows):
        source += " and the images' names"
    if loose := len({row.image_key for row in rows if not row.group}):
        source += f" and {counted(loose, 'image')} in no group"
    return f"{counted(count, 'group')} {source}"


def _shared_with_val(rows: Sequence[Row]) -> str:
    groups = {split: {row.group for row in in_split(rows, split)} - {""} for split in SPLITS}
    shared = {split: len(groups[split] & groups["val"]) for split in ("train", "test")}
    return "".join(f"; val shares {n:,} of them with {split}" for split, n in shared.items() if n)
