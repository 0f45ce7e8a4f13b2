"""`import table` with several labels on an image."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import NAMES, read_csv, save, write_csv
from projects import run

from logitbank.pipeline.data.task import read_task

ASK = "--question=Is the {label} in view?"
LABELS = ["bipolar", "grasper", "specimen bag"]
SHOWN = [{"grasper", "bipolar"}, {"grasper", "bipolar"}, {"specimen bag"}, set()]
LISTS = [["grasper", "bipolar"], ["Bipolar", "grasper", "Grasper"], ["specimen_bag"], []]


def table(cells, **more):
    pairs = zip(NAMES, cells, strict=False)
    return [{"image": f"{name}.png", "answer": cell, **more} for name, cell in pairs]


def shown(*arguments, labels=LABELS):
    """Each image's labels, once every image is known to be asked about each label once."""
    assert run("import", "table", *arguments, ASK, "--out", "task") == 0
    rows = read_task("task").rows
    assert {row.type for row in rows} == {"label"} and len(rows) == len(NAMES) * len(labels)
    said = {(Path(row.image).stem, row.question): row.answer for row in rows}
    return [
        {label for label in labels if said[name, f"Is the {label} in view?"] == "yes"}
        for name in NAMES
    ]


def refusal(capsys, *arguments):
    assert run("import", "table", *arguments, "--out", "task") == 1 and not Path("task").exists()
    return capsys.readouterr().err


@pytest.mark.parametrize("file", ["labels.json", "labels.parquet"])
def test_lists(file, capsys):
    save("labels.json", table(LISTS))
    pd.DataFrame(table(LISTS)).to_parquet("labels.parquet")
    assert shown(file) == SHOWN
    assert "3 labels, and their images: bipolar 2, grasper 2, spec" in capsys.readouterr().out


@pytest.mark.parametrize(
    "written",
    [
        lambda labels: str(set(labels)),
        lambda labels: ", ".join([*map(repr, labels[:1]), *labels[1:]]),
        lambda labels: str([np.str_(label) for label in labels]),
        *(", ".join, ";".join, " | ".join, "\n".join, str),
        lambda labels: str(tuple(labels)),
        lambda labels: str(labels).replace(",", ""),
        lambda labels: str(labels).replace("'", '"'),
        lambda labels: f"[{', '.join(labels)}]",
        lambda labels: "".join(f"{label}," for label in labels) or "None",
    ],
)
def test_lists_as_text(written):
    write_csv(Path("labels.csv"), table(map(written, LISTS)))
    assert shown("labels.csv") == SHOWN


def test_a_line_for_each_label_gives_its_box_to_that_label_alone():
    lines = [
        {"image": f"{name}.png", "tool": label, "x1": n, "y1": 0, "x2": 9, "y2": 9}
        for name, labels in zip(NAMES, SHOWN, strict=True)
        for n, label in enumerate(sorted(labels) or [""])
    ]
    assert shown(save("boxes.json", lines), "--column=answer=tool") == SHOWN
    assert [row.box and row.box[0] for row in read_task("task").rows[:3]] == [0, 1, None]


def test_labels_are_renamed_and_dropped(capsys):
    file = save("labels.json", table(["0 1", [1, 0], "Bag", "No Finding"]))
    values = ["0=grasper", "1=bipolar", "bag=specimen bag", "no finding="]
    assert "value" in refusal(capsys, file, ASK, "--value=answer:bga=x")
    assert shown(file, *(f"--value=answer:{value}" for value in values)) == SHOWN


def test_a_column_for_each_label(capsys):
    lines = ["Frame\tGrasper\tBipolar\tSpecimen_Bag\tblurred"]
    marks = ["1\t1\t0\t1", "TRUE\t1.0\tno\t0", "0\t0\t1\t0", "0\t\t0\t1"]
    lines += [f"{name}\t{cells}" for name, cells in zip(NAMES, marks, strict=True)]
    Path("tools.txt").write_text("\n".join(lines))
    given = "tools.txt", "--column=image=Frame"
    assert "give --label-columns" in refusal(capsys, *given, ASK)
    assert "'grasper'" in refusal(capsys, *given, ASK, "--label-columns=Graspr")
    given += ("--label-columns=Grasper, Bipolar,Specimen_Bag",)
    assert "needs a --question with {label}" in refusal(capsys, *given, "--question=Which?")
    assert run("import", "table", *given, ASK, "--out", "gap") == 0
    (left_out,) = read_csv(Path("gap/left-out.csv"))
    assert left_out["question"] == "Is the bipolar in view?" and len(read_task("gap").rows) == 11
    assert shown(*given, "--value=bipolar:=0") == SHOWN


def test_splits_and_unlabelled_frames_are_kept():
    rows = table(LISTS[:3], type="train")
    rows[2]["type"] = "test"
    more = save("more.json", [{"image": f"{NAMES[3]}.png"}])
    given = save("labels.json", rows), f"--split=unlabelled={more}", ASK
    assert run("import", "table", *given, "--out", "task") == 0
    task = read_task("task")
    assert [(r.split, r.type) for r in task.rows[5:7]] == [("train", "label"), ("test", "label")]
    assert [row.question for row in task.unlabelled] == [""]


@pytest.mark.parametrize(
    ("cells", "option", "said"),
    [
        (LISTS[:2], "--question=Which?", '--question "Is the {label} in view?"'),
        (LISTS, "--question=Is the {tool} there?", "only {label} is filled in"),
        ([[0, 1, 1], [1, 0, 0]], ASK, "they hold only 0, 1"),
        ([[], ""], ASK, "only empty cells"),
        ([["hook"], [{"name": "hook"}]], ASK, "record 2: "),
        ([[f"word {n}" for n in range(501)]], ASK, "the limit is 500"),
    ],
)
def test_what_is_no_list_of_labels_is_refused(cells, option, said, capsys):
    assert said in refusal(capsys, save("labels.json", table(cells)), option)


def test_two_orders_of_one_list_never_silently_become_two_answers(capsys):
    cells = ["grasper, bipolar", "Bipolar;grasper", "1,2", "2,1"]
    asked = save("labels.json", table(cells)), "--question=Which?"
    assert run("import", "table", *asked, "--out", "one") == 0
    assert [row.answer for row in read_task("one").rows] == [*["bipolar, grasper"] * 2, *cells[2:]]
    assert "are made one answer. To ask about each" in capsys.readouterr().out
    own = save("qa.json", table(cells, question="In which order?"))
    assert run("import", "table", own, "--out", "two") == 0
    assert "stay two answers" in capsys.readouterr().out
    assert len({row.answer for row in read_task("two").rows}) == 4
