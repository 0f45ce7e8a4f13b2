"""Giving each row and unlabelled frame its group and split, where the table leaves them open."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from logitbank.cache.digests import FileDigests
from logitbank.cache.keys import digest
from logitbank.pipeline.data.rows import SPLITS, Row, in_split
from logitbank.pipeline.data.splits.groups import (
    SplitSources,
    group_key,
    is_divided,
    is_plain,
    level,
    values_by,
)
from logitbank.pipeline.data.splits.videos import find_sequences, names_in_paths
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
    rows: Sequence[Row], sources: SplitSources, digests: FileDigests, file_key: Callable[[str], str]
) -> Splitting:
    """The rows, with the splits and groups that the table left empty filled in.

    An image in no group is drawn by `file_key` of its name.
    """
    of_image = {row.image_key: row.group for row in rows if row.group}
    rows = [
        replace(row, group=of_image[row.image_key])
        if not row.group and row.image_key in of_image
        else row
        for row in rows
    ]
    is_loose = bool(sources.group) and not is_plain(sources.group_column)
    needs_names = is_loose or not all(row.group for row in rows)
    sequences = find_sequences(rows, digests) if needs_names else {}
    if is_loose and not sources.split and _adds_nothing(rows, sequences):
        rows, sources = [replace(row, group="") for row in rows], SplitSources()
    if sources.group_column not in ("", "group"):
        rows = _within_names(rows, sources.group_column)
    if sources.split or not sources.group:
        rows = _with_sequences(rows, sequences)
    groups = _groups_in_words(rows, sources)
    if sources.split:
        how = f"The split is given by {sources.split}, with {groups or 'no groups'}"
        return Splitting(list(rows), f"{how}{_shared_with_val(rows)}.")
    units = [row.group or file_key(row.image) for row in rows]
    splits = splits_by_group(set(units)) if groups else {u: drawn_split(u) for u in set(units)}
    drawn = [replace(row, split=splits[unit]) for row, unit in zip(rows, units, strict=True)]
    if obstacle := _obstacle(rows, sources, sequences):
        training = [replace(row, split="train") for row in rows]
        return Splitting(training, "No split could be drawn.", obstacle)
    by = f"over {groups}" if groups else "image by image, as no videos or patients were found"
    return Splitting(drawn, f"The split was drawn {by}.")


def drawn_split(group: str) -> str:
    return DRAWN_SPLITS[int(digest(group), 16) % len(DRAWN_SPLITS)]


def splits_by_group(groups: set[str]) -> dict[str, str]:
    """Each group's drawn split, changed if need be so that one group trains and one tests."""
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
    """The rows, with groups such as clips replaced by the video or patient in their paths."""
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
    wholes = {group: name for name, inner in parts.items() if len(inner) > 1 for group in inner}
    return [
        replace(row, group=wholes[row.group], group_inferred=True) if row.group in wholes else row
        for row in rows
    ]


def _with_sequences(rows: Sequence[Row], sequences: dict[str, str]) -> list[Row]:
    """The rows, with each ungrouped frame put in its sequence's one group, or in a new one."""
    names = [sequences.get(row.image_key, "") for row in rows]
    given = values_by(names, [row.group for row in rows])
    groups = {name: joined.pop() for name, joined in given.items() if len(joined) == 1}
    return [
        replace(row, group=groups.get(name, name), group_inferred=True)
        if name and not row.group
        else row
        for row, name in zip(rows, names, strict=True)
    ]


def _obstacle(rows: Sequence[Row], sources: SplitSources, sequences: dict[str, str]) -> str:
    """Why no fair split can be drawn, or nothing if one can."""
    if loose := [row for row in rows if not row.group and row.image_key in sequences]:
        return (
            f"The image {loose[0].image} on {loose[0].where} is one frame of a sequence, but "
            f"has nothing in {sources.group}. Fill in its group, and that of the other frames "
            f"({len(loose):,} to mend)."
        )
    sizes = Counter({row.image_key: row.group or row.image_key for row in rows}.values())
    inferred = {row.group for row in rows if row.group_inferred}
    if sources.group and len(sizes) == 1 and not inferred:
        return (
            f"Every row has the same value in {sources.group}, so none can be held out for "
            "testing. Add another video or patient, or a column `split`."
        )
    ((largest, size),) = sizes.most_common(1)
    if largest in inferred and size > LARGEST_SHARE * sizes.total():
        return (
            f"The images named like {largest} are evidently frames of one sequence, and a "
            f"split drawn among them would test on what it trains on. {ASK_FOR_GROUP}"
        )
    return ""


def _groups_in_words(rows: Sequence[Row], sources: SplitSources) -> str:
    if not (count := len({row.group for row in rows} - {""})):
        return ""
    source = (
        f"from {sources.group}" if sources.group else "inferred from the images' names and content"
    )
    if sources.group and any(row.group_inferred for row in rows):
        source += " and the images' names"
    if loose := len({row.image_key for row in rows if not row.group}):
        source += f" and {counted(loose, 'image')} in no group"
    return f"{counted(count, 'group')} {source}"


def _shared_with_val(rows: Sequence[Row]) -> str:
    groups = {split: {row.group for row in in_split(rows, split)} - {""} for split in SPLITS}
    shared = {split: len(groups[split] & groups["val"]) for split in ("train", "test")}
    return "".join(f"; val shares {n:,} of them with {split}" for split, n in shared.items() if n)


def place_frames(
    frames: Sequence[Row],
    listed: Sequence[Row],
    settled: Sequence[Row],
    sources: SplitSources,
    digests: FileDigests,
) -> tuple[list[Row], list[Row]]:
    """Unlabelled frames in their groups: those to use, and those that a drawn split holds out.

    `listed` has the labelled rows as the table gives them, and `settled` once they are split.
    """
    relatives = _Relatives(frames, listed, settled, sources, digests)
    kept, left_out = list[Row](), list[Row]()
    for frame in frames:
        relative = relatives.of(frame)
        if relative and relative.group:
            frame = replace(frame, group=relative.group, group_inferred=relative.group_inferred)
        elif not frame.group and (sequence := relatives.sequences.get(frame.image_key)):
            frame = replace(frame, group=sequence, group_inferred=True)
        is_drawn_out = relative and relative.split != "train" and not sources.split
        (left_out if is_drawn_out else kept).append(frame)
    return kept, left_out


def only_validated_on(rows: Sequence[Row]) -> list[Row]:
    """The validation rows of videos that are not trained on, so no frame may be theirs."""
    trained = {row.group for row in in_split(rows, "train")} - {""}
    return [row for row in in_split(rows, "val") if row.group not in trained]


class _Relatives:
    """Finds a labelled row of a frame's video or patient. A held-out one is preferred."""

    def __init__(
        self,
        frames: Sequence[Row],
        listed: Sequence[Row],
        settled: Sequence[Row],
        sources: SplitSources,
        digests: FileDigests,
    ) -> None:
        # A later row takes an earlier one's place in each dictionary, so the test rows come last.
        pairs = sorted(zip(listed, settled, strict=True), key=lambda p: SPLITS.index(p[1].split))
        rows = [row for _, row in pairs]
        self._by_image = {row.image_key: row for row in rows}
        in_paths = {key: match[0] for key, match in names_in_paths(rows).items()}
        self._by_name = {
            **{group_key(in_paths[r.image_key]): r for r in rows if r.image_key in in_paths},
            **{group_key(name): r for was, r in pairs for name in (was.group, r.group) if name},
        }
        self._groups = {frame.image_key: frame.group for frame in frames if frame.group}
        as_training = [replace(frame, split="train" if sources.split else "") for frame in frames]
        # Under another name than `group`, a column may hold clips of the videos that paths name.
        self._are_groups_whole = sources.group_column in ("", "group")
        self.sequences: dict[str, str] = {}
        if not (self._are_groups_whole and all(frame.group for frame in frames)):
            self.sequences = find_sequences([*listed, *as_training], digests)
        self._by_sequence = {
            self.sequences[row.image_key]: row for row in rows if row.image_key in self.sequences
        }

    def of(self, frame: Row) -> Row | None:
        group = frame.group or self._groups.get(frame.image_key, "")
        folder = PurePosixPath(frame.image).parent.name
        # A folder 1/ is as likely to be a batch as to be the patient 1.
        named = self._by_name.get(group_key(group or ("" if folder.isdigit() else folder)))
        found = [self._by_image.get(frame.image_key), named]
        if not (group and (self._are_groups_whole or named)):
            found.append(self._by_sequence.get(self.sequences.get(frame.image_key, "")))
        return max(filter(None, found), key=lambda row: SPLITS.index(row.split), default=None)
