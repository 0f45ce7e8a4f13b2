"""`split-task`: new tasks from one, with validation rows drawn, labels withheld or rows divided."""

import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import digest
from logitbank.pipeline.data.rows import UNLABELLED, Row, grouped, in_split
from logitbank.pipeline.data.splits.likeness import repeats
from logitbank.pipeline.data.tables import cells
from logitbank.pipeline.data.tables.table import read_table
from logitbank.pipeline.data.task import (
    HOW_SPLIT,
    OVERLAP_NOTE,
    POSSIBLE_ANSWERS,
    Task,
    new_task,
    require_unedited,
    set_without_images,
    source_note,
    table_in,
    write_rows,
)
from logitbank.pipeline.data.text import counted
from logitbank.pipeline.scoring.features import FEATURES, SCORES

FORMAT = "split-task"
# A row as it is to be written, with the other cells of its table's row.
Line = tuple[Row, dict[str, str]]


def lines_of(task: Task) -> list[Line]:
    if task.obstacle:
        raise LogitbankError(f"{task.folder} has no split to keep. {task.obstacle}")
    records = read_table(table_in(task.folder), cells.REQUIRED, cells.OPTIONAL)
    labelled = [record.others for record in records if not cells.is_unlabelled(record.cells)]
    return [*zip(task.rows, labelled, strict=True), *((row, {}) for row in task.unlabelled)]


def with_validation(lines: Sequence[Line], share: float, seed: int) -> list[Line]:
    """The lines, with this share of the training groups moved to validation.

    Their unlabelled frames are left out, and so is any other group of frames that looks like them.
    The frames in no group count as one.
    """
    rows = [row for row, _ in lines]
    _require_no_validation(rows)
    units = _units(rows)
    trained, tested = ({units[r.image_key] for r in in_split(rows, s)} for s in ("train", "test"))
    if len(trained) < 2:
        raise LogitbankError("The training rows are all of one group, so none can be held out.")
    # Where a published split overlaps, groups without test rows come first.
    ranked = sorted(trained, key=lambda unit: (unit in tested, digest([seed, unit])))
    drawn = set(ranked[: _count(share, len(ranked))])
    moved = []
    for row, others in lines:
        if row.split == "test" or units[row.image_key] not in drawn:
            moved.append((row, others))
        elif row.split == "train":
            moved.append((replace(row, split="val"), others))
    validated = in_split((row for row, _ in moved), "val")
    frames = grouped(in_split((row for row, _ in moved), UNLABELLED), lambda row: row.group)
    alike = {group for group, members in frames.items() if repeats(validated, members)}
    return [line for line in moved if line[0].split != UNLABELLED or line[0].group not in alike]


def with_validation_rows(lines: Sequence[Line], share: float, seed: int) -> list[Line]:
    """The lines, with this share of the training rows moved to validation, repeats together.

    This suits only a split whose test rows ask about training images.
    """
    rows = [row for row, _ in lines]
    _require_no_validation(rows)
    trained = in_split(rows, "train")
    if {row.image_key for row in trained}.isdisjoint(r.image_key for r in in_split(rows, "test")):
        raise LogitbankError(
            "No test image is trained on, so no validation image may be. Leave out --single-rows."
        )
    ranked = sorted({row.key for row in trained}, key=lambda key: digest([seed, key]))
    drawn = set(ranked[: _count(share, len(ranked))])
    return [
        (replace(row, split="val") if row.split == "train" and row.key in drawn else row, others)
        for row, others in lines
    ]


def with_few_labels(lines: Sequence[Line], share: float, seed: int) -> list[Line]:
    """The lines, with labels on only this share of the training groups.

    Any other training row keeps just its image, question and group, as any other cell may give
    the answer away. A smaller share keeps some of the groups that a larger one does.
    """
    units = _units([row for row, _ in lines])
    trained = {units[row.image_key] for row, _ in lines if row.split == "train"}
    if len(trained) < 2:
        raise LogitbankError("The training rows are all of one group, which must keep its labels.")
    ranked = sorted(trained, key=lambda unit: digest([seed, "labelled", unit]))
    withheld = set(ranked[_count(share, len(ranked)) :])
    return [
        (replace(row, split=UNLABELLED, answer="", also_accepted=(), box=None), {})
        if row.split == "train" and units[row.image_key] in withheld
        else (row, others)
        for row, others in lines
    ]


def training_answers(lines: Sequence[Line]) -> set[str]:
    return {row.answer for row, _ in lines if row.split == "train"}


def by_answer(lines: Sequence[Line], count: int, seed: int) -> dict[str, list[Line]]:
    """Class-incremental tasks by name, each with as many answers, in a drawn order."""
    _require_no_unlabelled_questions(lines)
    answers = training_answers(lines)
    if 2 * count > len(answers):
        raise LogitbankError(
            f"{counted(len(answers), 'answer is', 'answers are')} too few for "
            f"{counted(count, 'task')} of two each."
        )
    ranked = sorted(answers, key=lambda answer: digest([seed, answer]))
    parts = {answer: n * count // len(ranked) for n, answer in enumerate(ranked)}

    def part_of(row: Row) -> int:
        """The row's task. A held-out row whose answer is never trained on is drawn into one."""
        known = [parts[answer] for answer in (row.answer, *row.also_accepted) if answer in parts]
        return known[0] if known else int(digest([seed, row.answer]), 16) % count

    places = [None if row.split == UNLABELLED else part_of(row) for row, _ in lines]
    return {
        f"{n + 1}-answers": [
            line for line, place in zip(lines, places, strict=True) if place in (n, None)
        ]
        for n in range(count)
    }


def by_type(lines: Sequence[Line]) -> dict[str, list[Line]]:
    """Type-incremental tasks by name, one for each type of question."""
    _require_no_unlabelled_questions(lines)
    labelled = [row for row, _ in lines if row.split != UNLABELLED]
    if untyped := [row for row in labelled if not row.type]:
        raise LogitbankError(
            f"The row on {untyped[0].where} has no `type`. Fill in that column, or choose it with "
            "`logitbank import table --column type=NAME`."
        )
    types = list(dict.fromkeys(row.type for row in in_split(labelled, "train")))
    if stray := sorted({row.type for row in labelled}.difference(types)):
        raise LogitbankError(f"No training row has the type {stray[0]!r}. Give those rows another.")
    return {
        f"{n}-{re.sub(r'[^a-z0-9]+', '-', kind).strip('-')[:40] or 'type'}": [
            line for line in lines if line[0].type == kind or line[0].split == UNLABELLED
        ]
        for n, kind in enumerate(sorted(types), 1)
    }


def write_tasks(
    task: Task, parts: dict[Path, list[Line]], how: str, possible: Collection[str] = ()
) -> list[str]:
    """Write the tasks, which name the images where they are, and return a line about each.

    The `possible` answers are added to those that the task lists.
    """
    for out in parts:
        if task.folder.is_relative_to(out.resolve()):
            raise LogitbankError(f"{out} holds the task itself. Choose another --out.")
        require_unedited(out)
        # Any other task has images of its own, which this one may name.
        if source_note(out).get("format", FORMAT) != FORMAT:
            raise LogitbankError(f"{out} is a task with images of its own. Choose another --out.")
    earlier = source_note(task.folder).get(HOW_SPLIT, "") if task.marks_splits else task.how_split
    how = f"{earlier} {how}".strip()
    without_images, told = set_without_images(task.folder), []
    for out, lines in parts.items():
        note = {"format": FORMAT, "set_without_images": without_images, HOW_SPLIT: how}
        with new_task(out, note) as draft:
            names = dict.fromkeys(name for _, others in lines for name in others)
            write_rows(
                draft,
                [
                    _cells(
                        row,
                        row.image if without_images else os.path.relpath(row.path, out.resolve()),
                    )
                    | {name: others.get(name, "") for name in names}
                    for row, others in lines
                ],
            )
            _copy_what_came_with(task, draft)
            if possible:
                # As JSON, in which no answer can be taken for a header or for several cells.
                listed = sorted({*task.possible_answers, *possible})
                text = json.dumps(listed, ensure_ascii=False, indent=2)
                (draft / POSSIBLE_ANSWERS).write_text(f"{text}\n", encoding="utf-8")
        counts = Counter(row.split for row, _ in lines)
        told.append(f"{out}: {', '.join(f'{n:,} {split}' for split, n in counts.items())} rows")
    return told


def _require_no_validation(rows: Sequence[Row]) -> None:
    if in_split(rows, "val"):
        raise LogitbankError("The task has validation rows already. Leave out --validation.")


def _require_no_unlabelled_questions(lines: Sequence[Line]) -> None:
    """Every part gets all the unlabelled frames, and would so be taught the others' questions."""
    if any(row.split == UNLABELLED and row.question for row, _ in lines):
        raise LogitbankError(
            "An unlabelled row has no answer or type to say which task its question belongs to. "
            "Divide the task with --by first, and then give each part --labelled or its questions."
        )


def _count(share: float, total: int) -> int:
    return min(max(1, round(share * total)), total - 1)


def _units(rows: Sequence[Row]) -> dict[str, str]:
    """By image key, the image's group, or else the key itself."""
    frames = grouped(rows, lambda row: row.image_key)
    return {key: max(row.group for row in frame) or key for key, frame in frames.items()}


def _cells(row: Row, image: str) -> dict[str, object]:
    copied = {name: getattr(row, name) for name in ("question", "answer", "split", "group")}
    accepted = {cells.ALSO_ACCEPTED: json.dumps(row.also_accepted) if row.also_accepted else ""}
    corners = dict(zip(cells.CORNERS, row.box or 4 * ("",), strict=True))
    return {"image": Path(image).as_posix(), **copied, **accepted, **corners}


def _copy_what_came_with(task: Task, draft: Path) -> None:
    if task.declares_overlap:
        (draft / OVERLAP_NOTE).write_text(f"As in {task.folder.name}.\n", encoding="utf-8")
    for name in (FEATURES, POSSIBLE_ANSWERS):
        if (task.folder / name).is_file():
            shutil.copyfile(task.folder / name, draft / name)
    if (scores := task.folder / SCORES).is_dir():
        shutil.copytree(scores, draft / SCORES)
