"""Tables that say more, or less, than an image, a question and its answer in each row."""

import json
import re
import shlex
from pathlib import Path

import pytest
from helpers import noise_image, read_csv, write_csv
from projects import run

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.task import read_task

NAMES = ["ant", "bee", "cat", "dog"]
TOOLS = [["hook", "bag", "clip"], ["bag", "clip", "hook"], ["clip", "hook", "bag"]]


@pytest.fixture(autouse=True)
def images(in_own_folder):
    for n, name in enumerate(NAMES):
        noise_image(Path(f"{name}.png"), n)


def save(name, document):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(json.dumps(document))
    return name


def table(*changes):
    """A row for each change, which is about the image of its answer unless that is changed."""
    return [
        {"image": f"{name}.png", "question": "Which?", "answer": name, **change}
        for name, change in zip(NAMES, changes, strict=False)
    ]


def imported(*arguments, out="task"):
    assert run("import", "table", *arguments, "--out", out) == 0
    return read_task(out).rows


def refusal(capsys, *arguments):
    assert run("import", "table", *arguments, "--out", "task") == 1 and not Path("task").exists()
    return capsys.readouterr().err


def answers(rows):
    return [row.answer for row in rows]


def in_columns(name):
    return lambda texts: {name.format(k): text for k, text in zip("ABC", texts, strict=True)}


def lettered(texts):
    return [f"{letter}: {text}" for letter, text in zip("ABC", texts, strict=True)]


CHOICES = {
    "with letters": lambda texts: in_columns("Choice {}")(lettered(texts)),
    "options": in_columns("option_{}"),
    "bare letters": in_columns("{}"),
    "short": in_columns("op{}"),
    "numbered": lambda texts: {f"option{n}": text for n, text in enumerate(texts, 1)},
    "a list": lambda texts: {"choices": lettered(texts)},
    "as pandas saves a list": lambda texts: {"options": str(texts)},
    "by letter": lambda texts: {"options": {"D": None, **in_columns("{}")(texts)}},
}


def asked(shape, said, choices=TOOLS):
    return table(*({**shape(c), "answer": a} for c, a in zip(choices, said, strict=False)))


@pytest.mark.parametrize("shape", CHOICES)
def test_a_choices_letter_becomes_its_text(shape):
    save("all.json", asked(CHOICES[shape], ["A", "(c)", "B. hook"]))
    imported("all.json")
    assert [row["answer"] for row in read_csv(Path("task/qa.csv"))] == 3 * ["hook"]


def test_answers_that_only_look_like_letters_or_numbers_of_choices_stay():
    shape, groups = CHOICES["options"], [["B", "A", "O"], ["B", "A", "AB"]]
    assert answers(imported(save("a.json", asked(shape, ["A", "AB"], groups)))) == ["a", "ab"]
    assert answers(imported(save("a.json", asked(shape, "AC", groups)))) == ["b", "ab"]
    assert answers(imported(save("a.json", asked(shape, "21", 2 * ["321"])))) == ["2", "1"]
    germs = [["E. coli", "B. fragilis", "C. difficile"]]
    assert answers(imported(save("a.json", asked(shape, "C", germs)))) == ["c. difficile"]
    mixed = asked(shape, "AC") + table({}, {}, {"answer": "B"})[2:]
    assert answers(imported(save("a.json", mixed))) == ["hook", "hook", "b"]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (asked(CHOICES["a list"], [0, 2, 1]), "`choices`, and the answer 0 may count them from"),
        (asked(CHOICES["short"], ["E", "A,C", "B"]), "`opa`, `opb`, `opc`, and the answer 'A,C'"),
        (asked(CHOICES["short"], "A", ["BAO"]), "the letter of one and the text of another"),
        (table({"options": "hook or bag", "answer": "A"}), "needs them as a JSON list"),
    ],
    ids=range(4),
)
def test_a_choice_that_cannot_be_told_is_refused(rows, cause, capsys):
    assert cause in refusal(capsys, save("all.json", rows))


def test_numbers_of_choices_are_read_once_the_user_says_where_they_start():
    save("all.json", asked(CHOICES["a list"], [0, 2, 1]))
    options = [f"--value=answer:{n}={letter}" for n, letter in enumerate("ABC")]
    assert answers(imported("all.json", *options)) == 3 * ["hook"]


@pytest.mark.parametrize(
    ("usual", "held_out"),
    [
        ("plain", "test_reworded"),
        ("plain", "plainTest"),
        ("plain", "Testing (plain)"),
        ("", "test-2"),
        ("main", "External test"),
        ("training arm", "testing arm"),
    ],
)
@pytest.mark.parametrize("file", ["all.json", "train.json"])
def test_a_split_inside_a_longer_value_is_refused_and_the_remedy_works(
    usual, held_out, file, capsys
):
    save(file, table(*({"wording": value} for value in (usual, usual, held_out))))
    more = [save("test.json", table({}, {}, {}, {})[3:])] if file == "train.json" else []
    (remedy,) = re.findall(r"with (--column split=wording .*)\. If", refusal(capsys, file, *more))
    assert [r.split for r in imported(file, *shlex.split(remedy))] == ["train", "train", "test"]


def test_a_task_that_is_read_directly_trains_on_no_row_that_a_value_holds_out():
    write_csv(Path("qa.csv"), table({"part": "main"}, {"part": "held_out_site"}))
    with pytest.raises(LogitbankError, match="`part` seems to hold rows out, as line 3 has"):
        read_task(".")
    said = [("leak test", "It is a test of the staple line"), ("closure", "A trainee in training")]
    write_csv(Path("qa.csv"), table(*({"phase": phase, "note": note} for phase, note in said)))
    assert not read_task(".").marks_splits


def test_the_mark_of_an_image_is_no_part_of_a_question():
    marked = ["<image>\nIs 1 < 2?", "Is 1 < 2?<IMAGE 1>", "Picture 1: <img>a.png</img> Is 1 < 2?"]
    marked.append("<|vision_start|><|image_pad|><|vision_end|>Is 1 < 2?")
    write_csv(Path("qa.csv"), table(*({"question": question} for question in marked)))
    assert [row.question for row in read_task(".").rows] == 4 * ["Is 1 < 2?"]
    imported("qa.csv")
    assert [row["question"] for row in read_csv(Path("task/qa.csv"))] == 4 * ["Is 1 < 2?"]
    write_csv(Path("qa.csv"), table({"question": "Is <image 1> older than <image 2>?"}))
    with pytest.raises(LogitbankError, match="the question is about 2 images"):
        read_task(".")
