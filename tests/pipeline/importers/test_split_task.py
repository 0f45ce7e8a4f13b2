"""`split-task`."""

from collections import Counter
from pathlib import Path

import pytest
from helpers import contents, edit_rows, list_unlabelled, make_task, read_csv
from projects import run

from logitbank.pipeline.data.task import OVERLAP_NOTE, POSSIBLE_ANSWERS, read_task, scan_task


@pytest.fixture
def whole():
    """Ten training videos of two frames, and no validation rows."""

    def described(row):
        kind = "Closed" if row["answer"] in ("yes", "no") else "Open"
        video = f"{row['split']}-{int(row['image'][-7:-4]) // 2}"
        return row | {"group": video, "type": kind, "note": "=1+1"}

    task = make_task(Path("whole"), train=20, val=0, test=4)
    edit_rows(task, lambda rows: [described(row) for row in rows])
    return task


def labels(*tasks):
    return Counter((r.key, r.answer, r.split, r.box) for t in tasks for r in read_task(t).rows)


def test_validation_rows_are_whole_training_groups(whole):
    list_unlabelled(whole, group="train-0")
    before, drawn = contents(whole), []
    for seed in (0, 0, 1):
        assert run("split-task", whole, "--validation", 0.3, "--seed", seed, "--out", "new") == 0
        task = read_task("new")
        drawn.append({row.group for row in task.split("val")})
        assert not drawn[-1] & {row.group for row in (*task.split("train"), *task.unlabelled)}
        assert [r.key for r in task.split("test")] == [
            r.key for r in read_task(whole).split("test")
        ]
        assert [r.key for r in task.rows] == [r.key for r in read_task(whole).rows]
    assert len(drawn[0]) == 3 and drawn[0] == drawn[1] != drawn[2]
    assert contents(whole) == before
    assert read_csv(Path("new/qa.csv"))[0]["note"] == "'=1+1"


def test_withheld_groups_keep_their_questions_and_nothing_that_tells_an_answer(whole):
    before, kept = read_task(whole), []
    for share in (0.2, 0.5):
        assert run("split-task", whole, "--labelled", share, "--out", "new") == 0
        task = read_task("new")
        kept.append({row.group for row in task.split("train")})
        assert labels("new") == {
            (r.key, r.answer, r.split, r.box): 1
            for r in before.rows
            if r.split == "test" or r.group in kept[-1]
        }
        withheld = [(r.key, r.group) for r in before.split("train") if r.group not in kept[-1]]
        assert [(row.key, row.group) for row in task.unlabelled] == withheld
        lines = [line for line in read_csv(Path("new/qa.csv")) if line["split"] == "unlabelled"]
        filled = {name for line in lines for name, cell in line.items() if cell}
        assert filled == {"image", "question", "split", "group"}
    assert [len(groups) for groups in kept] == [2, 5] and kept[0] < kept[1]


def test_validation_rows_are_drawn_before_labels_are_withheld(whole):
    assert run("split-task", whole, "--validation", 0.2, "--out", "all") == 0
    assert run("split-task", whole, "--validation", 0.2, "--labelled", 0.25, "--out", "few") == 0
    every, few = read_task("all"), read_task("few")
    assert [r.key for r in few.split("val")] == [r.key for r in every.split("val")]
    assert len({row.group for row in few.split("train")}) == 2


def test_the_withheld_rows_answers_are_listed_only_when_asked_for(whole):
    def with_own_answer(row):
        return row | {"answer": f"{row['split']}, {row['group']}"}

    edit_rows(whole, lambda rows: list(map(with_own_answer, rows)))
    few = ["split-task", whole, "--validation", 0.2, "--labelled", 0.25]
    assert run(*few, "--out", "plain") == 0 and not read_task("plain").possible_answers
    (whole / POSSIBLE_ANSWERS).write_text("another")
    assert run(*few, "--list-answers", "--out", "new") == 0
    task = read_task("new")
    trained = {row.answer for row in read_task(whole).split("train")}
    validated = {row.answer for row in task.split("val")}
    assert set(task.possible_answers) == trained - validated | {"another"}
    assert len(task.answers()) < len(trained - validated)


def test_possible_answers_are_read_by_name_and_go_with_the_task(whole):
    (whole / POSSIBLE_ANSWERS).write_bytes("\ufeffNight_Stand\r\n\r\nyes.\r\nYes".encode())
    assert run("split-task", whole, "--labelled", 0.5, "--out", "new") == 0
    assert read_task("new").possible_answers == ["night stand", "yes"]


@pytest.mark.parametrize(
    "text", ['yes\n"book, lamp"\nyes\n', '"book, lamp",\nyes,\n,\n', 'yes;\r\n"book, lamp";\r\n']
)
def test_check_shows_what_a_list_from_a_spreadsheet_adds(whole, capsys, text):
    (whole / POSSIBLE_ANSWERS).write_text(text)
    assert run("check", whole) == 0
    assert "possible-answers.txt adds 1: 'book, lamp'\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "lists no answers"),
        (600 * "a", "up to 500 characters"),
        ("yes, no, hook", "several cells"),
        ("yes\t12", "several cells"),
        ("yes;12", "several cells"),
        ('"hook\nyes', "quotes that enclose no whole answer"),
        ("Possible answers\nyes", "starts with the header"),
    ],
)
def test_an_unclear_list_of_answers_is_refused(whole, text, cause):
    (whole / POSSIBLE_ANSWERS).write_text(text)
    (problem,) = scan_task(whole).problems
    assert cause in problem.message


def test_any_answers_that_are_listed_are_read_back(whole):
    answers = ["label", "no; or", 'o"k', "yes, no"]
    edit_rows(whole, lambda rows: [r | {"answer": answers[n % 4]} for n, r in enumerate(rows)])
    assert run("split-task", whole, "--labelled", 0.5, "--list-answers", "--out", "new") == 0
    edit_rows(Path("new"), lambda rows: [row for row in rows if row["answer"] != "label"])
    assert read_task("new").possible_answers == answers


@pytest.mark.parametrize(
    ("options", "name"), [(["--by", "type"], "type"), (["--by", "answer", "--tasks", 2], "answer")]
)
def test_the_parts_share_nothing_and_lose_no_row(whole, options, name):
    assert run("split-task", whole, *options, "--out", "parts") == 0
    parts = sorted(Path("parts").iterdir())
    first, second = ({getattr(row, name) for row in read_task(part).rows} for part in parts)
    assert first and second and not first & second
    assert labels(*parts) == labels(whole)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--out", "new"], "Give --validation"),
        (["--validation", 15, "--out", "new"], "between 0 and 1"),
        (["--labelled", 10, "--out", "new"], "--labelled is a share"),
        (["--validation", 0.2, "--list-answers", "--out", "new"], "needs --labelled"),
        (["--validation", 0.2, "--out", "."], "holds the task itself"),
        (["--validation", 0.2, "--out", "whole"], "holds the task itself"),
        (["--validation", 0.2, "--single-rows", "--out", "new"], "No test image is trained on"),
        (["--labelled", 0.5, "--by", "type", "--out", "new"], "--by first"),
        (["--labelled", 0.5, "--by", "answer", "--tasks", 2, "--out", "new"], "--by first"),
        (["--by", "answer", "--tasks", 50, "--out", "new"], "too few for 50 tasks"),
    ],
)
def test_what_cannot_be_done_is_refused_and_nothing_is_written(whole, capsys, options, cause):
    before = contents(Path())
    assert run("split-task", whole, *options) != 0
    assert cause in capsys.readouterr().err and contents(Path()) == before


def test_labels_that_were_withheld_earlier_are_not_divided_either(whole, capsys):
    assert run("split-task", whole, "--labelled", 0.5, "--out", "few") == 0
    assert run("split-task", "few", "--by", "type", "--out", "new") == 1
    assert "--by first" in capsys.readouterr().err


def test_a_task_without_types_or_with_validation_rows_is_refused(task, capsys):
    assert run("split-task", task, "--by", "type", "--out", "new") == 1
    assert run("split-task", task, "--validation", 0.2, "--out", "new") == 1
    printed = capsys.readouterr().err
    assert "has no `type`" in printed and "has validation rows already" in printed


def test_single_rows_follow_a_split_that_overlaps(whole):
    def tested(row):
        return row | {"split": "test"} if row["question"].startswith("Where") else row

    edit_rows(whole, lambda rows: 2 * list(map(tested, rows)))
    (whole / OVERLAP_NOTE).touch()
    assert run("split-task", whole, "--validation", 0.25, "--single-rows", "--out", "new") == 0
    train, val = (read_task("new").split(name) for name in ("train", "val"))
    assert len(val) == pytest.approx((len(train) + len(val)) / 4, abs=1)
    assert {row.image_key for row in val} & {row.image_key for row in train}
    assert not {row.key for row in val} & {row.key for row in train}


def test_a_task_with_images_is_never_replaced_and_the_draw_is_recorded(whole, capsys):
    assert run("import", "table", whole / "qa.csv", "--out", "imported") == 0
    assert run("split-task", "imported", "--by", "type", "--out", "parts") == 0
    before, draw = contents(Path("imported")), ("split-task", "parts/2-open", "--validation", 0.2)
    assert run(*draw, "--out", "imported") == 1 and contents(Path("imported")) == before
    assert run(*draw, "--out", "new") == 0
    how = read_task("new").how_split
    assert "by type into 2" in how and "20% of the training groups" in how
