"""Unlabelled frames change no labelled row, and are kept apart from the held-out ones."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import (
    contents,
    drifting_scenes,
    edit_rows,
    list_unlabelled,
    make_task,
    noise_image,
    write_csv,
)
from projects import run

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import read_json
from logitbank.cache.keys import digest
from logitbank.pipeline import api
from logitbank.pipeline.data.check import require_no_leaks
from logitbank.pipeline.data.prepared import Prepared
from logitbank.pipeline.data.task import OVERLAP_NOTE, origin, origin_of, read_task

VIDEOS = [f"VID{n}" for n in range(12)]


def task_of(rows, folder=Path("task")):
    """Each row gets a question and an answer, and each image that is missing is noise."""
    for row in rows:
        if not (folder / row["image"]).exists():
            noise_image(folder / row["image"], int(digest(row["image"]), 16))
    blank = {name: "" for row in rows for name in row}
    write_csv(folder / "qa.csv", [blank | {"question": "Q?", "answer": "a"} | row for row in rows])
    return read_task(folder)


def frame(image, **cells):
    return {"image": image, "question": "", "answer": "", "split": "unlabelled", **cells}


def test_they_change_nothing_that_is_prepared_of_the_labelled_rows(task, capsys):
    before = read_task(task)
    Prepared(Path("before")).write(before)
    for n in range(2):
        noise_image(task / f"{n}.png", n)
    asked = frame("1.png", split="Unlabeled", question="Why?", answer="secret")
    edit_rows(task, lambda rows: [*rows, frame("0.png"), asked])
    after, prepared = read_task(task), Prepared(Path("after"))
    prepared.write(after)
    expected = [("0.png", "", "", "unlabelled"), ("1.png", "Why?", "", "unlabelled")]
    for rows in (after.unlabelled, prepared.unlabelled()):
        assert [(row.image, row.question, row.answer, row.split) for row in rows] == expected
    assert (after.rows, after.listed_answers) == (before.rows, before.listed_answers)
    written = contents(Path("after"))
    assert b"secret" not in written.pop(Path("train/rows/unlabelled.json"))
    earlier, totals = contents(Path("before")), Path("totals.json")
    assert written | {totals: earlier[totals]} == earlier
    old, new = (read_json(Path(name, totals)) for name in ("before", "after"))
    assert new["sizes"].pop("unlabelled")["rows"] == 2
    assert new | {"checksum": old["checksum"]} == old
    assert origin_of([*after.split("train"), *after.unlabelled]) == origin(task, "train")
    assert run("check", task, "--json") == 0
    assert json.loads(capsys.readouterr().out)["splits"]["unlabelled"] == 2
    prepared.write(before)
    assert prepared.unlabelled() == []


@pytest.mark.parametrize(
    ("labelled", "unlabelled"),
    [
        (lambda v, n: {"group": v}, lambda v: {"group": v}),
        (lambda v, n: {"video": v}, lambda v: {"video": v.lower()}),
        (lambda v, n: {"video": v, "patient": f"of {v}"}, lambda v: {"group": f"{v}.mp4"}),
        (lambda v, n: {"video": v, "patient": f"of {v}"}, lambda v: {"video": v}),
        (lambda v, n: {"group": f"of-{v[3:]}"}, lambda v: {"image": f"of-{v[3:]}/x.png"}),
        (lambda v, n: {"image": f"{v}_{n}.png"}, lambda v: {"image": f"more/{v}_9.png"}),
        (lambda v, n: {"image": f"{v}_{n}.png"}, lambda v: {"group": v}),
        (lambda v, n: {"image": f"{v}_0.png"}, lambda v: {"image": f"more/{v}_9.png"}),
    ],
)
def test_a_drawn_split_stays_and_its_held_out_videos_are_left_out(labelled, unlabelled):
    rows = [{"image": f"{digest([v, n])}.png"} | labelled(v, n) for v in VIDEOS for n in range(2)]
    before = task_of(rows)
    frames = [frame(f"{digest(video)}.png") | unlabelled(video) for video in VIDEOS]
    after = task_of([*rows, *frames])
    assert (after.rows, after.split_record) == (before.rows, before.split_record)
    splits = [row.split for row in before.rows[::2]]
    assert "test" in splits
    kept = [own["image"] for own, split in zip(frames, splits, strict=True) if split == "train"]
    assert [row.image for row in after.unlabelled] == kept
    assert len(after.left_out) == len(VIDEOS) - len(kept)


def test_frames_that_look_like_a_drawn_test_video_are_refused():
    rows = [{"image": f"{video}_{n}.png"} for video in VIDEOS for n in range(4)]
    tested = task_of(rows).split("test")[0].group
    frames = [frame(f"{letter}.jpg") for letter in "abcd"]
    for n, scene in enumerate(drifting_scenes(0, 4)):
        scene.save(f"task/{tested}_{n}.png")
        scene.save(Path("task", frames[n]["image"]))
    with pytest.raises(LogitbankError, match="nearly the same as images in unlabelled"):
        require_no_leaks([task_of([*rows, *frames])])


GIVEN = [
    {"image": "a.png", "split": "train", "group": "one"},
    {"image": "b.png", "split": "val", "group": "one"},
    {"image": "c.png", "split": "test", "group": "two"},
]


@pytest.mark.parametrize(
    ("cells", "phrase"),
    [
        ({"image": "b.png"}, "1 val image is also in unlabelled"),
        ({"image": "c.png"}, "1 test image is also in unlabelled"),
        ({"image": "d.png", "group": "Two"}, "1 test group is also in unlabelled"),
    ],
)
def test_overlap_with_a_given_split_is_refused_or_stated(cells, phrase):
    require_no_leaks([task_of([*GIVEN, frame("e.png", group="one")])])
    with pytest.raises(LogitbankError, match=phrase):
        require_no_leaks([task_of([*GIVEN, frame(**cells)])])
    Path("task", OVERLAP_NOTE).touch()
    assert phrase in api.read_task("task").split_record.overlap


def test_a_frame_of_a_test_video_that_has_one_labelled_image_is_refused():
    rows = [{"image": "VID1_0.png", "split": "train"}, {"image": "VID2_0.png", "split": "test"}]
    assert task_of([*rows, frame("VID1_5.png")]).unlabelled
    with pytest.raises(LogitbankError, match=r"group 'VID2' is in unlabelled too, as VID2_5"):
        require_no_leaks([task_of([*rows, frame("VID2_5.png")])])


def test_they_may_not_be_another_tasks_test_rows():
    first, second = task_of(GIVEN), make_task(Path("second"))
    list_unlabelled(second, group="two")
    with pytest.raises(LogitbankError, match="1 test group is also in unlabelled of second"):
        require_no_leaks([first, read_task(second)])
    list_unlabelled(second)
    shutil.copy("task/c.png", second / "more/a.png")
    with pytest.raises(LogitbankError, match=r"c.png is in unlabelled too, as more/a.png"):
        require_no_leaks([first, read_task(second)])


def test_a_problem_in_the_second_table_names_that_table(task):
    list_unlabelled(task)
    (task / "more/b.png").unlink()
    with pytest.raises(LogitbankError, match=r"unlabelled.csv, line 3: the image more/b.png is"):
        read_task(task)
    list_unlabelled(task, split="test")
    with pytest.raises(LogitbankError, match="every row of this table is unlabelled"):
        read_task(task)


def test_import_table_and_make_task_carry_them():
    rows = [
        {"image": f"{digest(v)}.png", "question": "Q?", "answer": "a", "video": v} for v in VIDEOS
    ]
    rows.append(frame("new.png", video="VID99"))
    splits = [row.split for row in task_of(rows).rows]
    assert run("import", "table", "task/qa.csv", "--out", "imported") == 0
    for task in (read_task("imported"), api.make_task(rows, "made", images="task")):
        assert [row.split for row in task.rows] == splits
        assert [row.group for row in task.unlabelled] == ["VID99"]
