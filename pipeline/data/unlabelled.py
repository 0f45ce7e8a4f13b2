"""Which video or patient each unlabelled frame is from, without moving any labelled row."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from logitbank.pipeline.data.group_columns import spelling_key
from logitbank.pipeline.data.likeness import Likeness
from logitbank.pipeline.data.marks import Marks
from logitbank.pipeline.data.rows import SPLITS, Row, in_split
from logitbank.pipeline.data.sequences import find_sequences, names_in_paths

LOOK_HELD_OUT = (
    "Many unlabelled frames are nearly the same as held-out images, as frames of one video are. "
    "Name each row's video or patient in a column `group`, for the unlabelled frames too."
)


@dataclass
class Placement:
    kept: list[Row] = field(default_factory=list)
    # Frames of the videos that a drawn split holds out.
    left_out: list[Row] = field(default_factory=list)
    # The leaks that comparing images' keys and groups' names would miss.
    problems: list[str] = field(default_factory=list)


def place_frames(
    frames: Sequence[Row],
    listed: Sequence[Row],
    settled: Sequence[Row],
    marks: Marks,
    likeness: Likeness | None,
) -> Placement:
    """`listed` has the labelled rows as the table gives them, and `settled` once they are split."""
    relatives = _Relatives(frames, listed, settled, marks, likeness)
    placement = Placement()
    for frame in frames:
        relative = relatives.of(frame)
        if relative and relative.group:
            frame = replace(frame, group=relative.group, group_inferred=relative.group_inferred)
        elif not frame.group and (sequence := relatives.sequences.get(frame.image_key)):
            frame = replace(frame, group=sequence, group_inferred=True)
        if relative and relative.split != "train" and not marks.split:
            placement.left_out.append(frame)
            continue
        placement.kept.append(frame)
        is_nameless = relative and not relative.group and relative.image_key != frame.image_key
        if relative and is_nameless and relative.split == "test":
            placement.problems.append(
                f"the unlabelled image {frame.image} is evidently from the same video or patient "
                f"as the test image {relative.image}; remove it, or give each its own `group`"
            )
    is_explicit = marks.group_column == "group" and all(row.group for row in [*listed, *frames])
    may_hide_a_video = not (marks.split or is_explicit)
    if may_hide_a_video and likeness and repeat_held_out(placement.kept, settled, likeness):
        placement.problems.append(LOOK_HELD_OUT)
    return placement


def repeat_held_out(frames: Sequence[Row], labelled: Sequence[Row], likeness: Likeness) -> bool:
    """Whether the frames look like those of a video that is tested on, or only validated on."""
    trained = {row.group for row in in_split(labelled, "train")} - {""}
    val = [row for row in in_split(labelled, "val") if row.group not in trained]

    def repeat(these: Sequence[Row], those: Sequence[Row]) -> bool:
        test = [replace(row, split="test") for row in these]
        return likeness.repeats([*test, *(replace(row, split="train") for row in those)])

    # A short clip repeats few of the held-out images, but many of its frames repeat one.
    return any(
        repeat(held_out, frames) or repeat(frames, held_out)
        for held_out in (in_split(labelled, "test"), val)
    )


class _Relatives:
    """Finds a labelled row of a frame's video or patient. A held-out one is preferred."""

    def __init__(
        self,
        frames: Sequence[Row],
        listed: Sequence[Row],
        settled: Sequence[Row],
        marks: Marks,
        likeness: Likeness | None,
    ) -> None:
        # A later row takes an earlier one's place in each dictionary, so the test rows come last.
        pairs = sorted(zip(listed, settled, strict=True), key=lambda p: SPLITS.index(p[1].split))
        rows = [row for _, row in pairs]
        self._by_image = {row.image_key: row for row in rows}
        self._by_group = {
            name: row for was, row in pairs for name in (was.group, row.group) if name
        }
        in_paths = names_in_paths(rows)
        self._by_spelling = {
            **{spelling_key(in_paths[r.image_key][0]): r for r in rows if r.image_key in in_paths},
            **{spelling_key(row.group): row for row in rows if row.group},
        }
        self._of_image = {frame.image_key: frame.group for frame in frames if frame.group}
        # Under another name than `group`, a column may hold clips of the videos that paths name.
        self._are_groups_whole = marks.group_column in ("", "group")
        self.sequences: dict[str, str] = {}
        if not (self._are_groups_whole and all(frame.group for frame in frames)):
            as_training = [replace(frame, split="train" if marks.split else "") for frame in frames]
            self.sequences = find_sequences([*listed, *as_training], likeness)
        self._by_sequence = {
            self.sequences[row.image_key]: row for row in rows if row.image_key in self.sequences
        }

    def of(self, frame: Row) -> Row | None:
        group = frame.group or self._of_image.get(frame.image_key, "")
        found = [self._by_image.get(frame.image_key)]
        if group:
            found.append(self._by_group.get(group) or self._by_spelling.get(spelling_key(group)))
        else:
            # A folder 1/ is as likely to be a batch as to be the patient 1.
            names = [spelling_key(name) for name in PurePosixPath(frame.image).parts[:-1]]
            found += [self._by_spelling.get(name) for name in names[-1:] if not name.isdigit()]
        if not (group and (self._are_groups_whole or group in self._by_group)):
            found.append(self._by_sequence.get(self.sequences.get(frame.image_key, "")))
        return max(filter(None, found), key=lambda row: SPLITS.index(row.split), default=None)
