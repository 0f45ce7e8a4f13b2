"""`check`, and the overlap that stops a run."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import REPOSITORY, edit_rows, make_task, noise_image, write_csv
from PIL import Image
from projects import mark_as_retired, run

from logitbank.cache.files import read_sealed, write_sealed
from logitbank.pipeline.data.prepared import Prepared
from logitbank.pipeline.data.splits.overlap import SplitRecord, overlap_across
from logitbank.pipeline.data.task import OVERLAP_NOTE, read_task
from logitbank.stages.continual.step import steps_of
from logitbank.stages.kinds import open_project

TABLE = """image,question,answer,split,group
a.png,Where?,left,train,one
a.png,Where?,Left,train,one
a.png,Where?,right,train,one
b.png,What?,left,train,one
absent.png,,left,train,one
broken.png,What?,left,sometimes,one
copy.png,What?,left,test,two
c.png,Where?,up,test,one
"""


def check(capsys, *arguments):
    status = run("check", *arguments, "--json")
    return status, json.loads(capsys.readouterr().out)


def test_every_problem_at_once_with_its_line(capsys):
    for n, name in enumerate("abc"):
        noise_image(Path(f"{name}.png"), n)
    shutil.copy("b.png", "copy.png")
    Path("broken.png").write_text("not an image")
    Path("qa.csv").write_text(TABLE)
    status, found = check(capsys, ".")
    assert (status, found["rows"], found["answers"]) == (1, 8, {"left": 6, "right": 1, "up": 1})
    assert (found["imbalance"], found["question_only_accuracy"]) == (3, 0.5)
    expected = {
        "errors": [
            (6, "is missing"),
            (6, "question is empty"),
            (7, "unreadable"),
            (7, "'sometimes'"),
            (None, "1 test image is also in train"),
            (8, "copy.png is in train too, on line 5"),
            (None, "1 test group is also in train"),
            (9, "group 'one'"),
        ],
        "warnings": [(4, "'left' on line 2")],
        "notes": [(9, "the answer 'up'")],
    }
    for kind, problems in expected.items():
        for problem, (line, text) in zip(found[kind], problems, strict=True):
            assert problem["line"] == line and text in problem["message"]
    assert run("check", ".") == 1 and "warning, line 4: " in capsys.readouterr().out


def test_a_clean_task_passes_and_an_unreadable_one_still_gives_json(task, capsys):
    assert check(capsys, task)[0] == 0
    (task / "qa.csv").write_text("file,question\n")
    status, found = check(capsys, task)
    assert (status, found["rows"], found["answers"]) == (1, 0, {})


def test_check_says_how_the_split_was_made(task, capsys):
    groups = {"train": "one", "val": "one", "test": "two"}
    edit_rows(task, lambda rows: [row | {"video": groups[row["split"]]} for row in rows])
    how = (
        "The split is given by the column `split`, with 2 groups from the column `video`; "
        "val shares 1 of them with train."
    )
    status, found = check(capsys, task)
    assert (status, found["split"], found["overlap"]) == (0, how, [])
    assert run("check", task) == 0 and f"split: {how}" in capsys.readouterr().out


@pytest.mark.parametrize(("split", "other"), [("test", "train"), ("val", "train"), ("test", "val")])
def test_overlap_stops_until_it_is_declared_and_is_then_recorded(task, capsys, split, other):
    noise_image(task / "twice.png", 0)
    twice = [{"image": "twice.png", "split": name} for name in (split, other)]
    edit_rows(task, lambda rows: [*rows, *(rows[0] | own for own in twice)])
    phrase = f"1 {split} image is also in {other}"
    assert run("prepare", task, "--out", "out") == 1 and not Path("out").exists()
    message = capsys.readouterr().err
    assert phrase in message and f"create the file {task / OVERLAP_NOTE}" in message
    assert phrase in check(capsys, task)[1]["errors"][0]["message"]

    (task / OVERLAP_NOTE).touch()
    status, found = check(capsys, task)
    assert (status, found["overlap"]) == (0, [phrase])
    assert run("prepare", task, "--out", "out") == 0
    shutil.rmtree("out/train")
    assert Prepared(Path("out")).split_record() == SplitRecord(found["split"], [phrase])


def test_a_task_prepared_without_groups_or_a_split_record_still_opens(task):
    shutil.copy(task / "images/train-000.png", task / "images/test-000.png")
    prepared = Prepared(Path("out"))
    prepared.write(read_task(task))
    kept = {"image", "image_key", "question", "answer", "answers"}
    for file in [prepared.totals_file, *Path("out").glob("*/rows/rows.json")]:
        write_sealed(file, {k: v for k, v in read_sealed(file, 1).items() if k in kept}, 1)
    assert {row.group for row in prepared.rows("test")} == {""}
    assert prepared.split_record() == SplitRecord(overlap=["1 test image is also in train"])
    shutil.rmtree("out/train")
    assert prepared.split_record() == SplitRecord("How the split was made was not recorded.", [])


def test_a_videos_name_in_a_path_counts_across_tasks_but_a_pattern_of_frames_does_not():
    def rows(name, domain, split, place="video01", **column):
        folder = make_task(Path(name), domain, train=2, val=0, test=0)
        moved = {f"images/train-00{n}.png": f"{place}_{n}.png" for n in range(2)}
        for old, new in moved.items():
            (folder / old).rename(folder / new)
        changes = {"split": split, **column}
        edit_rows(folder, lambda rows: [r | changes | {"image": moved[r["image"]]} for r in rows])
        return read_task(folder).rows

    inferred = {"a": rows("a", 0, "test"), "b": rows("b", 1, "train")}
    assert {row.group for own in inferred.values() for row in own} == {"video01"}
    assert overlap_across(inferred) == {"a": ["1 test group is also in train of b"], "b": []}
    frames = {"e": rows("e", 0, "test", "frame"), "f": rows("f", 1, "train", "frame")}
    assert {row.group for task in frames.values() for row in task} == {"frame_*"}
    assert overlap_across(frames) == {"e": [], "f": []}
    named = {"c": rows("c", 0, "test", group="x"), "d": rows("d", 1, "train", group="x")}
    assert overlap_across(named) == {"c": ["1 test group is also in train of d"], "d": []}


def train_c_on_a_test_image_of_a():
    shutil.copy("tasks/a/images/test-000.png", "tasks/c/leak.png")
    edit_rows(Path("tasks/c"), lambda rows: [rows[0] | {"image": "leak.png"}, *rows])


def test_overlap_across_tasks_stops_check_survey_and_prepare(project, capsys):
    assert check(capsys)[0] == 0
    train_c_on_a_test_image_of_a()
    status, found = check(capsys)
    summary, place = found["tasks"][0]["errors"]
    assert status == 1 and summary["message"].startswith("1 test image is also in train of c")
    assert place["message"].endswith(f"on line 2 of {project.root}/tasks/c")
    assert run("survey") == run("prepare", "--step", 3) == 1
    assert capsys.readouterr().err.count(place["message"]) == 2
    Path("tasks/a", OVERLAP_NOTE).touch()
    assert run("survey") == 0 and "in train of c" in capsys.readouterr().err


def test_overlap_with_a_frozen_step_stops_only_while_it_can_be_mended(project, capsys):
    train_c_on_a_test_image_of_a()
    shutil.copy("tasks/c/leak.png", "tasks/b/images/val-000.png")
    for step in steps_of(open_project()):
        step.prepared.write(read_task(step.task_folder))
    mark_as_retired(2)
    status, found = check(capsys)
    frozen, *_, live = found["tasks"]
    assert (frozen["errors"], frozen["overlap"]) == ([], ["1 test image is also in val of b"])
    assert status == 1 and f"tasks/c/{OVERLAP_NOTE}" in live["errors"][0]["message"]
    edit_rows(Path("tasks/c"), lambda rows: rows[1:])
    assert check(capsys)[0] == run("prepare", "--step", 3) == 0


@pytest.mark.parametrize("kept", ["signatures", "images"])
def test_a_frozen_steps_test_images_are_known_when_saved_again(project, capsys, kept):
    copies = [{"image": f"{n}.jpg"} for n in range(2)]
    for n, copy in enumerate(copies):
        image = Image.open(f"tasks/a/images/test-00{n}.png")
        image.resize((200, 200)).save(Path("tasks/c", copy["image"]), quality=95)
    edit_rows(Path("tasks/c"), lambda rows: [*rows, *(rows[0] | copy for copy in copies)])
    mark_as_retired(1)
    if kept == "signatures":
        shutil.rmtree("tasks/a")
    else:
        file = steps_of(open_project())[0].prepared.rows_file("test")
        write_sealed(file, {k: v for k, v in read_sealed(file, 1).items() if k != "signatures"}, 1)
    status, found = check(capsys)
    assert status == 1 and found["tasks"][-1]["errors"][0]["message"].startswith(
        "in a, at least 2 test images are nearly the same as images in train of c"
    )


def test_the_stamp_of_a_task_covers_its_groups_and_how_it_was_split(project):
    def stamp(change):
        edit_rows(Path("tasks/a"), lambda rows: [*map(change, rows)])
        assert run("survey") == 0
        return Path("work/inputs/task-1.json").read_text()

    grouped = stamp(lambda row: row | {"group": row["split"]})
    regrouped = stamp(lambda row: row | {"group": f"{row['split']} video"})
    renamed = stamp(lambda row: {name.replace("group", "video"): row[name] for name in row})
    assert len({grouped, regrouped, renamed}) == 3


def test_overlap_stops_an_lvlm_project_too(model_folder, capsys):
    for n, name in enumerate("ab"):
        make_task(Path(name), n)
    tasks, model = ("--task", "a", "--task", "b"), model_folder("qwen2-vl")
    assert run("init", ".", "--preset", "lvlm", *tasks, "--teacher", model) == 0
    # Of an outside set, rows on training images are left out, so they are no overlap.
    shutil.copy("a/images/train-000.png", "b/images/test-000.png")
    capsys.readouterr()
    status, found = check(capsys)
    assert status == 0 and "are left out" in found["tasks"][1]["split"]
    shutil.copy("a/images/train-001.png", "a/images/val-000.png")
    assert check(capsys)[0] == run("survey") == 1
    assert "1 val image is also in train" in capsys.readouterr().err


def test_problems_are_summed_up_before_a_few_are_listed(task, capsys):
    edit_rows(task, lambda rows: rows + [rows[0] | {"answer": f"other {n}"} for n in range(30)])
    assert run("check", task) == 1
    out = capsys.readouterr().out
    assert out.index("30 warnings: a second answer") < out.index("warning, line")
    assert out.count("warning, line") == 3 and "more, which --all lists" in out
    assert run("check", task, "--all") == 1 and capsys.readouterr().out.count("warning, line") == 30


def test_the_version_is_the_one_in_the_changelog(capsys):
    assert run("--version") == 0
    _, version = capsys.readouterr().out.split()
    assert (REPOSITORY / "CHANGELOG.md").read_text().startswith(f"# Changelog\n\n## {version}\n")


def test_a_question_gets_one_note_for_its_scarce_answers(capsys):
    rows = []
    for n, name in enumerate("abcdefghijkl"):
        noise_image(Path(f"{name}.png"), n)
        answers = {"Hook?": "yes" if n < 2 else "no", "Bag?": "yes" if n < 5 else "no"}
        answers |= {"What is seen?": f"thing {n}", f"Is it case {n}?": "yes"}
        where = {"image": f"{name}.png", "split": "train"}
        rows += [where | {"question": text, "answer": answer} for text, answer in answers.items()]
    write_csv(Path("qa.csv"), rows)
    status, found = check(capsys, ".")
    assert status == 0 and [note["message"] for note in found["notes"] if note["line"]] == [
        "'What is seen?' has 12 training images, but too few for 'thing 0' (1), 'thing 1' (1), "
        "'thing 2' (1), and 9 more answers",
        "'Hook?' has 12 training images, but too few for 'yes' (2)",
    ]
