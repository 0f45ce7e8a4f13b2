"""Which rows are held out: split and group columns under any name, and frames of one video."""

import random
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import noise_image, read_csv, write_csv
from PIL import Image
from projects import run

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import digest
from logitbank.pipeline.data.check import require_no_leaks
from logitbank.pipeline.data.splits.draw import drawn_split
from logitbank.pipeline.data.splits.groups import group_key
from logitbank.pipeline.data.splits.overlap import overlap_across
from logitbank.pipeline.data.task import OVERLAP_NOTE, read_task
from logitbank.pipeline.generation.narration import Cutting
from logitbank.pipeline.generation.passages import gather

SPLITS = 3 * ["train"] + ["val"] + 2 * ["test"]
PAIRS = ["v1", "v1", "v2", "v2", "v3", "v3"]


def table(images=None, file="qa.csv", **columns):
    """Six unrelated images, unless others are named. Those that do not exist are noise."""
    images = images or [f"{letter}.png" for letter in "abcdef"]
    for n, image in enumerate(images):
        if not Path(image).exists():
            noise_image(Path(image), n)
    rows = {"image": images, "question": "Q?", "answer": "a", **columns}
    pd.DataFrame(rows).to_csv(file, index=False)


def task_of(images=None, **columns):
    table(images, **columns)
    return read_task(".")


def film(name, videos, frames, change=0.3):
    """Scenes that drift from frame to frame. With a `change` of 1, frames are unrelated."""
    chance, images = np.random.default_rng(0), []
    for video in range(videos):
        scene = chance.normal(size=(6, 8, 3))
        for frame in range(frames):
            scene = (1 - change**2) ** 0.5 * scene + change * chance.normal(size=scene.shape)
            letter, count = chr(97 + video), video * frames + frame
            parts = {"video": video, "letter": letter, "frame": frame, "count": count}
            parts |= {"tens": frame // 10, "units": frame % 10, "random": digest(count)[:12]}
            path = Path(name.format(**parts, tool=["hook", "clamp", "bag", "tube"][frame // 5 % 4]))
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((128 + 40 * scene).clip(0, 255).astype(np.uint8)).save(path)
            images.append(path.as_posix())
    return images


def splits(task):
    return [row.split for row in task.rows]


def groups(task):
    return [row.group for row in task.rows]


@pytest.mark.parametrize(
    "columns",
    [
        {"subset": SPLITS},
        {"Data-Set": ["Training"] * 3 + ["Validate", "TEST", "testing"]},
        {"phase": SPLITS},
        {"Verwendung": SPLITS},
        {"split_v2": 3 * ["tr"] + ["va", "te", "ts"]},
        {"usage": 3 * ["Training"] + ["Validation", "PublicTest", "PrivateTest"]},
        {"holdout": 4 * [False] + 2 * [True], "is_val": [0, 0, 0, 1, 0, 0]},
        {"fold": SPLITS, "partition": SPLITS, "origin": "train"},
        {"is_train": [1, 1, 1, 0, 0, 0], "isVal": [0, 0, 0, 1, 0, 0]},
        {"test": ["no"] * 4 + ["yes"] * 2, "val": [False] * 3 + [True, False, False]},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_a_split_is_used_whatever_its_column_is_called(columns):
    task = task_of(**columns)
    assert splits(task) == SPLITS and task.marks_splits
    assert f"`{next(iter(columns)).lower()}`" in task.split_record.how


def test_rows_that_are_all_marked_test_are_never_trained_on():
    assert splits(task_of(subset="test")) == ["test"] * 6


def test_folders_give_the_split_where_no_column_does():
    folders = ["Train", "train_images", "training", "valid", "test", "test2019"]
    images = [f"dev/{f}/{letter}.png" for f, letter in zip(folders, "abcdef", strict=True)]
    task = task_of(images)
    assert splits(task) == SPLITS and "folders" in task.split_record.how
    assert splits(task_of(images, subset=SPLITS[::-1])) == SPLITS[::-1]
    with pytest.raises(LogitbankError, match="line 8 is in no such folder"):
        task_of([*images, "dev/extra/g.png"])


@pytest.mark.parametrize(
    ("train", "test"), [("imagesTr/", "imagesTs/"), ("trainA/", "testA/"), ("train_", "x_test_")]
)
def test_other_names_of_folders_and_files_give_the_split(train, test):
    images = [f"{start}{n}.png" for n, start in enumerate(4 * [train] + 2 * [test])]
    assert splits(task_of(images)) == 4 * ["train"] + 2 * ["test"]
    assert not task_of(["test_tube.png", "valid.png", "a.png"]).marks_splits


@pytest.mark.parametrize(
    "name",
    [
        *("video", "Video ID", "videoName", "patient-no", "case", "SEQ", "study", "procedure_id"),
        *("video_title", "video_source", "patient_hash", "patient id (anon)", "pt_id"),
        *("animal_id", "accession_number"),
    ],
)
def test_a_group_is_used_whatever_its_column_is_called(name):
    task = task_of(**{name: PAIRS})
    assert groups(task) == PAIRS and splits(task) == splits(task_of(group=PAIRS))
    assert f"over 3 groups from the column `{name.lower()}`" in task.split_record.how


def test_nested_groups_mean_the_coarser_and_the_documented_names_come_first():
    patients = ["p1", "P1", "p1", "", "NA", ""]
    assert groups(task_of(clip=PAIRS, patient=patients)) == 4 * ["P1"] + 2 * ["clip v3"]
    assert groups(task_of(case=["07", "7", "7.0", "70", "0", "0"])) == 3 * ["07"] + ["70", "0", "0"]
    assert groups(task_of(group=PAIRS, patient=patients)) == PAIRS
    assert groups(task_of(group="", video=PAIRS)) == PAIRS
    assert splits(task_of(split=SPLITS, subset=SPLITS[::-1])) == SPLITS


@pytest.mark.parametrize(
    "names",
    [
        ("VID74", "vid74", "VID74.mp4", "VID074", "video74", "74", "74.0", "Video_074.MTS"),
        ("VID74", "vid 74", "videos/74.avi", "\uff36\uff29\uff24\uff17\uff14", "case-74"),
        ("10234", "P10234", "patient #010234"),
        ("Test-Video", "test video.mp4", "TEST_VIDEO"),
    ],
)
def test_a_group_has_one_spelling(names):
    assert len(set(map(group_key, names))) == 1


def test_other_names_stay_other_groups():
    names = (
        "74",
        "740",
        "7.4",
        "7_40",
        "74a",
        "74b",
        "seq74",
        "liver 74",
        "0",
        "case P",
        "case V",
        "V74",
    )
    names += "1.1", "1.10", "病例74", "视频74", "--", "++"
    assert len(set(map(group_key, names))) == len(names)


@pytest.mark.parametrize("column", ["group", "video"])
def test_two_spellings_are_one_group_in_a_given_and_in_a_drawn_split(column):
    spelled = ["VID74", "v1", "v1", "v2", "vid074.mp4", "v3"]
    given = task_of(split=SPLITS, **{column: spelled})
    assert given.split_record.overlap == ["1 test group is also in train"]
    assert groups(task_of(**{column: spelled})) == ["VID74", "v1", "v1", "v2", "VID74", "v3"]


def test_a_column_that_names_one_video_throughout_counts():
    overlap = task_of(split=SPLITS, video="VID74").split_record.overlap
    assert overlap == ["1 test group is also in train"]


@pytest.mark.parametrize("placeholder", [0, -1])
def test_a_placeholder_throughout_is_no_group(placeholder):
    assert not any(groups(task_of(patient_id=placeholder)))


def test_a_loosely_named_column_moves_no_split_that_was_sound():
    images = film("VID{video}_{frame}.png", 3, 2)
    assert groups(task_of(images, video_title=PAIRS)) == groups(task_of(images))
    assert splits(task_of(accession_number=range(6))) == splits(task_of())
    assert groups(task_of(video=PAIRS, video_source=4 * ["site1"] + 2 * ["site2"])) == PAIRS


@pytest.mark.parametrize(
    ("whole", "part"), [("video", "clip"), ("patient_id", "series_number"), ("case", "video")]
)
def test_numbering_may_start_again_in_each_video_or_patient(whole, part):
    assert groups(task_of(**{whole: PAIRS, part: 3 * [0, 1]})) == PAIRS


@pytest.mark.parametrize(
    "column", [{"case": ["elective", "emergency"]}, {"session": [1, 2]}, {"clips": [0, 3]}]
)
def test_kinds_and_counts_are_no_groups(column):
    images = [f"{letter}.png" for letter in "abcdefghijkl"]
    columns = {name: 6 * values for name, values in column.items()}
    assert not any(groups(task_of(images, **columns)))
    require_no_leaks([task_of(images, **columns, split=2 * SPLITS)])


def test_a_column_taken_for_groups_by_mistake_can_be_renamed():
    with pytest.raises(LogitbankError, match="rename it, for example to `kind`"):
        require_no_leaks([task_of(split=SPLITS, study=3 * ["CT1", "MR1"])])
    require_no_leaks([task_of(split=SPLITS, kind=3 * ["CT1", "MR1"])])


def test_na_is_no_group():
    task = task_of(split=SPLITS, group=["NA", "a", "a", "n/a", "b", "NA"])
    assert groups(task) == ["", "a", "a", "", "b", ""] and not task.split_record.overlap


def test_a_finer_column_gives_way_to_the_video_in_the_path():
    images, clips = film("VID{video}_{frame}.png", 3, 4), [f"c{n // 2}" for n in range(12)]
    assert groups(task_of(images, clip=clips)) == groups(task_of(images))
    assert groups(task_of(images, group=clips)) == groups(task_of(images, patient=clips)) == clips
    images = film("{letter}/video1/{frame}.png", 6, 2)
    assert groups(task_of(images, video=clips)) == clips


@pytest.mark.parametrize("column", ["video", "group"])
@pytest.mark.parametrize("last", [["", ""], ["7", ""]])
def test_an_empty_cell_hides_no_video_that_straddles_a_given_split(column, last):
    images, split = film("VID{video}_{frame}.png", 2, 2), 3 * ["train"] + ["test"]
    task = task_of(images, split=split, **{column: ["6", "6", *last]})
    assert task.split_record.overlap == ["1 test group is also in train"]


def test_an_empty_group_cell_takes_its_images_group_or_stands_alone():
    task = task_of(["a.png", "a.png", "b.png", "c.png"], video=["v1", "", "v2", ""])
    assert groups(task) == ["v1", "v1", "v2", ""] and "1 image in no group" in task.how_split
    frames = task_of([f"frame_{n}.png" for n in range(4)], video=["v1", "", "v2", ""])
    with pytest.raises(LogitbankError, match="line 3 is one frame of a sequence"):
        require_no_leaks([frames])


@pytest.mark.parametrize(
    "columns",
    [
        {"phase": ["preparation", "dissection", "dissection", "clipping", "testing", "closure"]},
        {"procedure": 3 * ["cholecystectomy", "nephrectomy"]},
        {"sequence": 2 * ["T1", "T2", "FLAIR"]},
        {"sequence": range(6)},
        {"study": 3 * ["CT", "MR"]},
        {"video": "all", "subset": "train"},
        {"video": 3 * ["yes", "no"], "patient": ""},
        {"status": 3 * ["valid", "invalid"], "is_valid": 3 * [1, 0]},
        {"set": 3 * ["kidney", "liver"], "dataset": 3 * [1, 2], "patient_age": 3 * [50, 60]},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_false_friends_change_nothing(columns):
    task = task_of(**columns)
    assert splits(task) == [drawn_split(row.image_key) for row in task.rows]
    assert not any(groups(task)) and "image by image" in task.how_split


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"subset": SPLITS, "fold": SPLITS[::-1]}, "`subset` and the column `fold`.*line 2"),
        ({"set": SPLITS, "is_train": [1, 1, 1, 0, 0, 0]}, "line 5 is val by one and test"),
        ({"use": [*SPLITS[:5], "tset"]}, "`use` looks like the split, but line 7 has 'tset'"),
        ({"use": 3 * ["train", "hold-out"]}, "line 3 has 'hold-out'"),
        ({"subset": 5 * [""] + ["test"]}, r"line 2 has ''.*\(5 to mend\)"),
        ({"is_train": [1, 1, 1, 0, 0, ""]}, "On line 7, no one split follows"),
        ({"fold": 2 * [0, 1, 2]}, "does not say which rows are for testing"),
        ({"subset": 3 * ["learn", "judge"]}, "does not say which rows are for testing"),
        ({"test": 3 * [0, 1]}, "`test` looks like a split"),
        ({"video": PAIRS, "patient": 3 * ["p1", "p2"]}, "neither lies within the other"),
    ],
    ids=range(10),
)
def test_what_is_ambiguous_is_refused_and_the_remedy_works(columns, cause):
    with pytest.raises(LogitbankError, match=cause):
        task_of(**columns)
    assert splits(task_of(**columns, split=SPLITS, group=list("abcdef"))) == SPLITS


def test_a_line_of_totals_is_refused_for_what_it_lacks():
    table(subset=SPLITS)
    Path("qa.csv").write_text(Path("qa.csv").read_text() + "Total,,,6\n")
    with pytest.raises(LogitbankError, match="used:\n  line 8: the image Total is missing"):
        read_task(".")


def test_cells_of_other_types_serve_and_odd_ones_in_unused_columns_do_no_harm():
    table()
    typed = pd.read_csv("qa.csv").assign(
        is_train=[True] * 4 + [False] * 2, video=[1, 1, 2, 2, 3, None], tags=[["x"]] * 6
    )
    Path("qa.csv").unlink()
    typed.to_parquet("qa.parquet")
    task = read_task(".")
    assert (splits(task), groups(task)) == (4 * ["train"] + 2 * ["test"], [*"11223", ""])


def test_a_few_groups_give_train_and_test_and_a_draw_that_had_both_stays():
    chance, repaired = random.Random(0), 0
    for _ in range(60):
        pool = [f"video {chance.random()}" for _ in range(chance.randint(2, 6))]
        names = (3 * pool)[:6]
        drawn, hashed = splits(task_of(group=names)), [*map(drawn_split, names)]
        assert {"train", "test"} <= set(drawn)
        assert len(set(zip(names, drawn, strict=True))) == len(pool)
        assert drawn == hashed or not {"train", "test"} <= set(hashed)
        repaired += drawn != hashed
    assert 10 < repaired < 50
    with pytest.raises(LogitbankError, match="same value in the column `group`"):
        task_of(group="only").split("test")


@pytest.mark.parametrize(
    ("name", "frames", "change"),
    [
        ("im/VID7{video}_{frame:06d}.png", 4, 1),
        ("v0{video}_{frame}.png", 4, 1),
        ("seq_{video}/left/{frame}.png", 4, 1),
        ("{frame}/Patient-{video}_x.png", 4, 1),
        ("{letter}/frame{frame:03d}.png", 4, 1),
        ("{letter}/{frame}.png", 8, 0.3),
        ("{letter}_{frame}_cam1.png", 32, 0.3),
        ("{video}_{frame}.png", 3, 0.02),
    ],
)
def test_frames_of_one_video_stay_together(name, frames, change):
    task = task_of(film(name, 5, frames, change))
    videos = defaultdict(set)
    for n, row in enumerate(task.rows):
        videos[n // frames].add((row.group, row.split))
    assert all(len(own) == 1 for own in videos.values()) and len(set(groups(task))) == 5
    assert {"train", "test"} <= set(splits(task)) and "5 groups inferred" in task.how_split


@pytest.mark.parametrize(
    ("name", "change"), [("frame_{count}.png", 1), ("video01/{count}.png", 1), ("{count}.png", 0.3)]
)
def test_one_sequence_stops_and_asks_for_groups(name, change, capsys):
    table(images := film(name, 1, 20, change))
    assert run("prepare", ".", "--out", "out") == run("check", ".") == 1
    assert "Add a column `group`" in capsys.readouterr().err and not Path("out").exists()
    # Groups overrule the images' names, but not their look.
    table(images, group=images)
    assert run("prepare", ".", "--out", "out") == (0 if change == 1 else 1)


@pytest.mark.parametrize(
    "name",
    [
        "frame{frame:03d}_op{video}.png",
        "op{video}/{frame}/left.png",
        "op{video}/{tens}_{units}.png",
        "op{video}/frame{frame:03d}_{tool}.png",
        "{tool}/op{video}_{frame:03d}.png",
        "{random}-op{video}_frame_{frame}.png",
        "{random}.png",
    ],
)
def test_frames_that_names_do_not_keep_together_stop_a_draw(name):
    images = film(name, 5, 40)
    with pytest.raises(LogitbankError, match=r"nearly the same.*Add a column `group`"):
        require_no_leaks([task_of(images)])
    require_no_leaks([task_of(images, group=[n // 40 for n in range(200)])])
    with pytest.raises(LogitbankError, match="nearly the same"):
        require_no_leaks([task_of(images, group=images)])
    Path(OVERLAP_NOTE).touch()
    require_no_leaks([task_of(images)])


@pytest.mark.parametrize("name", ["{tool}/VID{video}_{frame}.png", "{tool}/op{video}_{frame}.png"])
def test_a_video_in_several_answer_folders_is_one_group(name):
    task = task_of(film(name, 2, 40, 0.1), split=40 * ["train"] + 40 * ["test"])
    assert len(set(groups(task)[40:])) == 1 and not task.split_record.overlap


def task_in(folder, images, **columns):
    Path(folder).mkdir(exist_ok=True)
    pd.DataFrame(
        {"image": [f"../{image}" for image in images], "question": "Q?", "answer": "a", **columns}
    ).to_csv(f"{folder}/qa.csv", index=False)
    return read_task(folder)


@pytest.mark.parametrize("column", [None, "video"])
def test_a_drawn_split_stops_where_another_task_trains_on_its_test_video(column):
    def task(folder, images, **columns):
        videos = {column: [image[3] for image in images]} if column else {}
        return task_in(folder, images, **videos, **columns)

    images = film("VID{video}_{frame:02d}.png", 3, 20)
    second = task("second", images[1::2])
    tested = {row.image[6] for row in second.split("test")}
    first = task("first", images[::2], split="train")
    with pytest.raises(LogitbankError, match="No split is given for second") as refusal:
        require_no_leaks([first, second])
    assert "published" not in str(refusal.value)
    assert overlap_across({"a": first.rows, "b": second.rows})["b"]
    split = ["test" if image[3] in tested else "train" for image in images[::2]]
    require_no_leaks([task("first", images[::2], split=split), second])


@pytest.mark.parametrize("start", [1, 10234, 4810020])
def test_a_patients_number_is_one_patient_in_every_task_until_they_are_told_apart(start):
    images, patients = film("{random}.png", 1, 40, change=1), [start + n // 2 for n in range(20)]
    first = task_in("first", images[:20], patient_id=patients, split="train")
    second = task_in("second", images[20:], patient_id=patients, split="test")
    with pytest.raises(LogitbankError, match=r"10 test groups are also in train.*`liver 7`"):
        require_no_leaks([first, second])
    apart = [f"liver {patient}" for patient in patients]
    require_no_leaks([first, task_in("second", images[20:], group=apart, split="test")])


@pytest.mark.parametrize("name", ["img_{count:03d}.png", "{letter}/{frame}.png", "case{count}.png"])
def test_unrelated_numbered_images_are_drawn_one_by_one(name):
    task = task_of(film(name, 3, 35, change=1))
    assert splits(task) == [drawn_split(row.image_key) for row in task.rows]
    assert not any(groups(task))


@pytest.mark.parametrize("name", ["VID{video}_{frame}.png", "{count}.png"])
def test_a_given_split_overlaps_only_where_videos_evidently_straddle_it(name):
    images = film(name, 6, 10)
    by_video = task_of(images, split=3 * (10 * ["train"] + 10 * ["test"]))
    assert by_video.split_record.overlap == []
    assert len(set(groups(by_video)) - {""}) == (6 if "VID" in name else 0)
    (overlap,) = task_of(images, split=20 * ["train", "train", "test"]).split_record.overlap
    assert overlap.startswith("6 test groups" if "VID" in name else "1 test group")


def test_a_video_in_two_split_folders_is_one_unless_its_frames_are_numbered_twice():
    apart = task_of([f"{s}/video1/{n}.png" for s in ("train", "test") for n in (1, 2)])
    assert groups(apart) == 2 * ["train/video1"] + 2 * ["test/video1"]
    noise_image(Path("test/video1/3.png"), 9)
    shared = task_of(["train/video1/1.png", "train/video1/2.png", "test/video1/3.png"])
    assert shared.split_record.overlap == ["1 test group is also in train"]


def test_reading_again_compares_no_images(monkeypatch):
    monkeypatch.setattr("logitbank.cache.digests.SETTLED_NS", 0)
    table(film("{letter}/{frame}.png", 5, 8))
    first = read_task(".", Bank(Path("bank")))
    monkeypatch.setattr("logitbank.pipeline.data.splits.videos.open_image", None)
    assert groups(read_task(".", Bank(Path("bank")))) == groups(first) and all(groups(first))


def test_import_table_keeps_the_split_and_the_groups(capsys):
    table(file="sheet.csv", Subset=SPLITS, Video=list("aabcdd"), fold=SPLITS[::-1])
    assert run("import", "table", "sheet.csv", "--out", "task") == 1
    assert "--column split=NAME" in capsys.readouterr().err
    assert run("import", "table", "sheet.csv", "--out", "task", "--column=split=Subset") == 0
    assert "`group` is taken from the column `video`" in capsys.readouterr().out
    assert (splits(read_task("task")), groups(read_task("task"))) == (SPLITS, list("aabcdd"))


def test_import_table_keeps_the_folders_of_images_that_lie_elsewhere():
    table(film("disk/video{video}/{frame}.png", 2, 2), file="all.csv")
    Path("sheets").mkdir()
    rows = [row | {"image": f"../{row['image']}"} for row in read_csv(Path("all.csv"))]
    write_csv(Path("sheets/own.csv"), rows)
    assert run("import", "table", "sheets/own.csv", "--out", "task") == 0
    assert groups(read_task("task")) == 2 * ["video0"] + 2 * ["video1"]


def test_described_images_keep_their_split_and_their_videos():
    def passages(images, **columns):
        table(images, "descriptions.csv", description="A hook.", **columns)
        return gather([Path("descriptions.csv")], None, Cutting(), Path())

    marked = passages(None, subset=SPLITS, patient=PAIRS)
    assert [(p.split, p.group) for p in marked] == list(zip(SPLITS, PAIRS, strict=True))
    frames = passages([*film("VID{video}_{frame}.png", 2, 2), "a.png"])
    assert [p.group for p in frames[:4]] == 2 * ["VID0"] + 2 * ["VID1"] and frames[4].group
    with pytest.raises(LogitbankError, match="nearly the same"):
        passages(film("{random}.png", 2, 40))
