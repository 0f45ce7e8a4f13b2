"""Which video or patient each unlabelled frame is from, without moving any labelled row."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from logitbank.pipeline.data.group_columns import group_key
from logitbank.pipeline.data.marks import Marks
from logitbank.pipeline.data.rows import SPLITS, Row, in_split
from logitbank.pipeline.data.sequences import SeriesJudge, find_sequences, names_in_paths


@dataclass
class Placement:
    kept: list[Row] = field(default_factory=list)
    # Frames of the videos that a drawn split holds out.
    left_out: list[Row] = field(default_factory=list)


def place_frames(
    frames: Sequence[Row],
    listed: Sequence[Row],
    settled: Sequence[Row],
    marks: Marks,
    judge: SeriesJudge,
) -> Placement:
    """`listed` has the labelled rows as the table gives them, and `settled` once they are split."""
    relatives = _Relatives(frames, listed, settled, marks, judge)
    placement = Placement()
    for frame in frames:
        relative = relatives.of(frame)
        if relative and relative.group:
            frame = replace(frame, group=relative.group, group_inferred=relative.group_inferred)
        elif not frame.group and (sequence := relatives.sequences.get(frame.image_key)):
            frame = replace(frame, group=sequence, group_inferred=True)
        is_drawn_out = relative and relative.split != "train" and not marks.split
        (placement.left_out if is_drawn_out else placement.kept).append(frame)
    return placement


def only_validated_on(rows: Sequence[Row]) -> list[Row]:
    """The validation rows of videos that are not trained on, which no frame should give away."""
    trained = {row.group for row in in_split(rows, "train")} - {""}
    return [row for row in in_split(rows, "val") if row.group not in trained]


class _Relatives:
    """Finds a labelled row of a frame's video or patient. A held-out one is preferred."""

    def __init__(
        self,
        frames: Sequence[Row],
        listed: Sequence[Row],
        settled: Sequence[Row],
        marks: Marks,
        judge: SeriesJudge,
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
        as_training = [replace(frame, split="train" if marks.split else "") for frame in frames]
        # Under another name than `group`, a column may hold clips of the videos that paths name.
        self._are_groups_whole = marks.group_column in ("", "group")
        self.sequences: dict[str, str] = {}
        if not (self._are_groups_whole and all(frame.group for frame in frames)):
            self.sequences = find_sequences([*listed, *as_training], judge)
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
