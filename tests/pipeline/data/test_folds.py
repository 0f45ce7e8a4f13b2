"""Dividing groups into folds."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import digest
from logitbank.pipeline.data.check import require_no_leaks
from logitbank.pipeline.data.folds import folds_of
from logitbank.pipeline.data.rows import UNLABELLED, Row, in_split
from logitbank.pipeline.data.task import Task


def row(image, group="", split="train"):
    return Row(Path(), image, digest(image), "Is it?", "yes", split, group)


def task(name, videos, frames=4):
    """`videos` has each one's split."""
    rows = [
        row(f"{name} {video} {n}", video, split)
        for video, split in videos.items()
        for n in range(frames)
    ]
    return Task(Path(name), rows)


def held_out(one):
    return {row.group for row in in_split(one.rows, "test")}


def test_every_row_is_tested_once_and_no_fold_leaks_within_or_across_tasks():
    a = task("a", {"VID1": "train", "VID2": "train", "VID3": "test", "VID4": "val"})
    b = task("b", {"video_01": "train", "VID5": "train", "VID6": "test"})
    # One image is in two videos, and another is a group's in one task and loose in the next.
    b.rows.append(row("a VID2 0", "VID5"))
    c = Task(Path("c"), [row(name) for name in ("a VID1 1", *"uvwxyz")])
    a.unlabelled = [row(f"frame {n}", f"VID{n}", UNLABELLED) for n in (1, 2, 6, 9)]
    folds = folds_of([a, b, c])
    assert len(folds) == 3
    for n, whole in enumerate([a, b, c]):
        tested = Counter(row.key for fold in folds for row in in_split(fold[n].rows, "test"))
        assert tested == Counter(row.key for row in whole.rows)
    for first, second, third in folds:
        require_no_leaks([first, second, third])
        gone = held_out(first) | held_out(second)
        assert ("VID1" in gone) == ("video_01" in gone) and ("VID2" in gone) == ("VID5" in gone)
        assert {f.group for f in first.unlabelled} == {"VID1", "VID2", "VID6", "VID9"} - gone
        assert {row.group for row in in_split(first.rows, "val")} == {"VID4"} - gone
        assert ("VID3" in {r.group for r in in_split(first.rows, "train")}) != ("VID3" in gone)


def test_folds_are_even_and_do_not_depend_on_the_order_of_rows():
    whole = task("a", {f"v{n}": "train" for n in range(10)})
    folds = [held_out(only) for (only,) in folds_of([whole])]
    assert list(map(len, folds)) == [2] * 5
    assert folds == [
        held_out(only) for (only,) in folds_of([replace(whole, rows=whole.rows[::-1])])
    ]


def test_a_frame_that_could_be_from_any_video_is_left_out(caplog):
    whole = task("a", {"v1": "train", "v2": "test"})
    whole.unlabelled = [row("stray", "", UNLABELLED)]
    assert [only.unlabelled for (only,) in folds_of([whole])] == [[], []]
    assert "leaves out 1 unlabelled row of a for lack of a group" in caplog.text


@pytest.mark.parametrize(
    ("videos", "count", "message"),
    [
        ({"v1": "train"}, None, "b has 1 group .* too few for 2 folds. Add another"),
        ({"v1": "train", "v2": "test"}, 3, "b has 2 groups .* for 3 folds. Give --folds 2"),
        ({"v1": "train", "v2": "val"}, None, "b has too few groups .* no train rows"),
    ],
)
def test_a_task_with_too_few_groups_is_named(videos, count, message):
    with pytest.raises(LogitbankError, match=message):
        folds_of([task("a", {f"w{n}": "train" for n in range(6)}), task("b", videos)], count)
