"""Giving each row its group and its split, where the table leaves them open."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from logitbank.cache.keys import digest
from logitbank.pipeline.data.cells import drawn_split
from logitbank.pipeline.data.likeness import Likeness
from logitbank.pipeline.data.marks import Marks
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.data.sequences import find_sequences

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
    rows: Sequence[Row], marks: Marks, likeness: Likeness | None, file_key: Callable[[str], str]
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
    sequences = {}
    if not (all(row.group for row in rows) or (marks.split and marks.group)):
        sequences = find_sequences(rows, likeness)
    if not marks.group:
        rows = [
            replace(row, group=sequences[row.image_key], group_inferred=True)
            if row.image_key in sequences
            else row
            for row in rows
        ]
    groups = _groups_in_words(rows, marks)
    if marks.split:
        how = f"The split is given by {marks.split}, with {groups or 'no groups'}"
        return Splitting(rows, f"{how}{_shared_with_val(rows)}.")
    if obstacle := _obstacle(rows, marks, sequences):
        training = [replace(row, split="train") for row in rows]
        return Splitting(training, "No split could be drawn.", obstacle)
    units = [row.group or file_key(row.image) for row in rows]
    splits = splits_by_group(set(units)) if groups else {u: drawn_split(u) for u in set(units)}
    drawn = [replace(row, split=splits[unit]) for row, unit in zip(rows, units, strict=True)]
    by = f"over {groups}" if groups else "image by image, as no videos or patients were found"
    return Splitting(drawn, f"The split was drawn {by}.")


def splits_by_group(groups: set[str]) -> dict[str, str]:
    """Each is drawn by itself, but a few videos must still give one to train on and one to test."""
    ordered = sorted(groups, key=digest)
    splits = {group: drawn_split(group) for group in ordered}
    for wanted in ("train", "test")[: len(groups)]:
        if wanted not in splits.values():
            counts = Counter(splits.values())
            spare = (g for g in ordered if splits[g] == "val" or counts[splits[g]] > 1)
            splits[next(spare, ordered[0])] = wanted
    return splits


def _obstacle(rows: Sequence[Row], marks: Marks, sequences: dict[str, str]) -> str:
    if loose := [row for row in rows if not row.group and row.image_key in sequences]:
        return (
            f"The image {loose[0].image} on line {loose[0].line} is one frame of a sequence, but "
            f"has nothing in {marks.group}. Fill in its group, and that of the other frames "
            f"({len(loose):,} to mend)."
        )
    sizes = Counter({row.image_key: row.group or row.image_key for row in rows}.values())
    if marks.group and len(sizes) == 1:
        return (
            f"Every row has the same value in {marks.group}, so none can be held out for testing. "
            "Add another video or patient, or a column `split`."
        )
    if not marks.group and sequences:
        ((largest, size),) = sizes.most_common(1)
        if size > LARGEST_SHARE * sizes.total():
            return (
                f"The images named like {largest} are evidently frames of one sequence, and a "
                f"split drawn among them would test on what it trains on. {ASK_FOR_GROUP}"
            )
    return ""


def _groups_in_words(rows: Sequence[Row], marks: Marks) -> str:
    if not (count := len({row.group for row in rows} - {""})):
        return ""
    groups = f"{count:,} group" if count == 1 else f"{count:,} groups"
    source = f"from {marks.group}" if marks.group else "inferred from the images' names and content"
    loose = len({row.image_key for row in rows if not row.group})
    images = "1 image" if loose == 1 else f"{loose:,} images"
    return f"{groups} {source}" + (f" and {images} in no group" if loose else "")


def _shared_with_val(rows: Sequence[Row]) -> str:
    groups = {
        split: {row.group for row in rows if row.split == split and row.group}
        for split in ("train", "val", "test")
    }
    shared = {split: len(groups[split] & groups["val"]) for split in ("train", "test")}
    return "".join(f"; val shares {n:,} of them with {split}" for split, n in shared.items() if n)
