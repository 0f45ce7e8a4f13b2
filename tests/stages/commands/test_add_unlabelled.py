"""`add-unlabelled` adds a source whole, once, and only if it leaks nothing."""

import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import (
    contents,
    drifting_scenes,
    edit_rows,
    interrupted_after,
    noise_image,
    read_csv,
    write_csv,
)
from PIL import Image
from projects import mark_as_retired, run
from videos import film

from logitbank.pipeline.data.images.video import sampled_frames
from logitbank.pipeline.data.task import OVERLAP_NOTE, read_task


@pytest.fixture
def task():
    """Four frames of each of three videos, which are named after their splits."""
    folder, rows = Path("task"), []
    folder.mkdir()
    for seed, split in enumerate(["train", "val", "test"]):
        for n, scene in enumerate(drifting_scenes(seed, 4)):
            scene.save(folder / f"{seed}{n}.png")
            cells = {"image": f"{seed}{n}.png", "question": "Q?", "answer": "a"}
            rows.append(cells | {"split": split, "group": f"{split}-video"})
    write_csv(folder / "qa.csv", rows)
    return folder


def everything(folder):
    return contents(folder), sorted(folder.rglob("*"))


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "mpeg4"), ("a.avi", "mpeg4"), ("a.ts", "mpeg2video"), ("a.mpg", "mpeg2video")],
)
def test_the_right_frames_are_taken_from_each_container(name, codec):
    film(name, (Image.new("RGB", (64, 48), (4 * n,) * 3) for n in range(55)), codec)
    numbers, images, times = zip(*sampled_frames(Path(name), 0.8), strict=True)
    assert numbers == (0, 20, 40) and times == pytest.approx((0, 0.8, 1.6))
    assert [np.mean(image) for image in images] == pytest.approx([0, 80, 160], abs=3)


def test_videos_and_images_are_added_once(task):
    table = (task / "qa.csv").read_bytes()
    film("videos/first.mp4", drifting_scenes(7, 6), rate=1)
    for n, folder in enumerate(["a/stills", "b/stills", "task/own"]):
        noise_image(Path(folder, "x.png"), n)
    shutil.copy(task / "00.png", "a/stills/labelled.png")
    sources = "videos", "a/stills", "b/stills", "task/own"
    assert run("add-unlabelled", task, *sources, "--every", 2) == 0
    rows = read_task(task).unlabelled
    assert [row.group for row in rows] == ["first", "first", "first", "", "", ""]
    assert rows[1].image == "unlabelled/first/000002.jpg" and rows[-1].image == "own/x.png"
    assert len({row.image_key for row in rows}) == 6 and (task / "qa.csv").read_bytes() == table
    once = everything(task)
    assert run("add-unlabelled", task, *sources, "--every", 2) == 0 and everything(task) == once


def test_a_task_is_started_from_videos_and_then_labelled(capsys):
    film("first.mp4", drifting_scenes(7, 4), rate=10, ticks=[0, 3, 12, 25])
    film("second.mp4", drifting_scenes(8, 2), rate=1)
    assert run("add-unlabelled", "data/new", "first.mp4") == 0
    assert "give it a row in the new" in capsys.readouterr().out
    assert run("add-unlabelled", "data/new", "second.mp4", "first.mp4") == 0
    listed = read_csv(Path("data/new/unlabelled.csv"))
    assert [float(frame["time"]) for frame in listed] == [0, 1.2, 2.5, 0, 1]
    assert [frame["group"] for frame in listed] == ["first"] * 3 + ["second"] * 2
    with Path("data/new/qa.csv").open("a") as table:
        table.writelines(f"{frame['image']},Q?,a,{frame['group']}\n" for frame in listed[::3])
    assert [row.group for row in read_task("data/new").rows] == ["first", "second"]


def test_a_task_that_could_not_be_started_leaves_nothing(capsys):
    Path("broken.mp4").write_text("no video")
    assert run("add-unlabelled", "data/new", "broken.mp4") == 1
    assert "not a video that can be read" in capsys.readouterr().err and not Path("data").exists()
    assert run("add-unlabelled", "broken.mp4", ".") == 1
    assert "Give the task's folder first" in capsys.readouterr().err


def test_a_table_without_times_gains_the_column(task):
    noise_image(task / "old.png", 0)
    (task / "unlabelled.csv").write_bytes("\ufeffImage;Group\r\nold.png;007\r\n".encode())
    film("new.mp4", drifting_scenes(7, 1))
    assert run("add-unlabelled", task, "new.mp4") == 0
    lines = "\ufeffImage;Group;time", "old.png;007", "unlabelled/new/000000.jpg;new;0.000", ""
    assert (task / "unlabelled.csv").read_bytes() == "\r\n".join(lines).encode()
    assert [row.group for row in read_task(task).unlabelled] == ["007", "new"]


def test_each_image_is_decoded_once(task):
    noise_image(Path("new/x.png"), 0)
    with mock.patch.object(Image, "open", wraps=Image.open) as decoding:
        assert run("add-unlabelled", task, "new") == 0
    assert decoding.call_count == len(read_task(task).with_unlabelled) == 13


def test_frames_in_a_folder_named_after_a_test_video_are_refused(task, capsys):
    noise_image(Path("test-video/x.png"), 0)
    assert run("add-unlabelled", task, "test-video") == 1
    assert "The group 'test-video' has test rows in task" in capsys.readouterr().err


def test_a_table_that_a_spreadsheet_saved_is_continued_as_it_is(task):
    for n, name in enumerate(["task/old.png", "new/x.png"]):
        noise_image(Path(name), n)
    saved = "\ufeffGroup;Note;Image\r\n007;kept ;old.png".encode()
    (task / "unlabelled.csv").write_bytes(saved)
    assert run("add-unlabelled", task, "new", "--group", "a;b") == 0
    assert (task / "unlabelled.csv").read_bytes() == saved + b'\r\n"a;b";;unlabelled/new/x.png\r\n'


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Test-Video.mp4"], "has test rows"),
        (["--group", "val-video"], "has val rows"),
        (["copies"], "is of the val image 10.png"),
        (["renamed.mp4"], "nearly the same as held-out images"),
        (["broken.mp4"], "not a video that can be read"),
        (["task/qa.csv"], "neither an image nor a video"),
        (["nowhere"], "does not exist"),
        (["--every", 0], "above 0"),
    ],
)
def test_a_leak_or_a_bad_source_adds_nothing(task, capsys, arguments, message):
    noise_image(Path("good/x.png"), 0)
    for name in ("Test-Video.mp4", "renamed.mp4"):
        film(name, drifting_scenes(2, 4), rate=1)
    Path("broken.mp4").write_text("no video")
    Path("copies").mkdir()
    shutil.copy(task / "10.png", "copies/x.png")
    before = everything(task)
    assert run("add-unlabelled", task, "good", *arguments) == 1
    assert message in capsys.readouterr().err and everything(task) == before


def test_a_training_videos_name_excuses_no_frame_of_a_test_video(task, capsys):
    film("train-video.mp4", drifting_scenes(2, 4), rate=1)
    assert run("add-unlabelled", task, "train-video.mp4") == 1
    assert "nearly the same as held-out images of task" in capsys.readouterr().err


def test_the_user_can_overrule_the_comparison_and_must_then_declare_it(task, capsys):
    film("alike.mp4", drifting_scenes(2, 4), rate=1)
    assert run("add-unlabelled", task, "alike.mp4", "--no-compare") == 0
    assert len(read_task(task).unlabelled) == 4 and OVERLAP_NOTE in capsys.readouterr().out
    assert run("check", task) == 1
    (task / OVERLAP_NOTE).touch()
    assert run("check", task) == 0


def test_an_interruption_leaves_the_task_as_it_was(task):
    noise_image(Path("new/x.png"), 0)
    before = everything(task)
    with interrupted_after(0):
        assert run("add-unlabelled", task, "new") != 0
    assert everything(task) == before


def test_in_a_project_the_other_tasks_and_frozen_steps_count(project, capsys):
    noise_image(Path("new/x.png"), 0)
    assert run("add-unlabelled", "tasks/b", "tasks/a/images/test-000.png") == 1
    assert "test image images/test-000.png of a" in capsys.readouterr().err
    edit_rows(Path("tasks/a"), lambda rows: [r | {"group": f"{r['split']} VID68"} for r in rows])
    film("test_video68.mp4", drifting_scenes(0, 2), rate=1)
    assert run("add-unlabelled", "tasks/b", "test_video68.mp4") == 1
    assert "has test rows in a, as 'test VID68'" in capsys.readouterr().err
    mark_as_retired(1)
    assert run("add-unlabelled", "tasks/a", "new") == 1 and "frozen" in capsys.readouterr().err
    assert run("add-unlabelled", "tasks/b", "new") == 0
