"""Tables that say more, or less, than an image, a question and its answer in each row."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import NAMES, noise_image, read_csv, save, write_csv
from projects import run

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.images.stills import open_image
from logitbank.pipeline.data.task import read_task

TOOLS = [["hook", "bag", "clip"], ["bag", "clip", "hook"], ["clip", "hook", "bag"]]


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


def numbered_answers(texts):
    return {f"answer{n}": text for n, text in enumerate(texts, 1)}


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
    shutil.copy("all.json", "qa.json")
    assert answers(read_task(".").rows) == 3 * ["hook"]
    imported("all.json")
    assert [row["answer"] for row in read_csv(Path("task/qa.csv"))] == 3 * ["hook"]


def test_answers_that_only_look_like_letters_or_numbers_of_choices_stay():
    shape, groups = CHOICES["options"], [["B", "A", "O"], ["B", "A", "AB"]]
    assert answers(imported(save("a.json", asked(shape, ["A", "AB"], groups)))) == ["a", "ab"]
    assert answers(imported(save("a.json", asked(shape, "AC", groups)))) == ["b", "ab"]
    assert answers(imported(save("a.json", asked(shape, "21", 2 * ["321"])))) == ["2", "1"]
    germs = [["E. coli", "B. fragilis", "C. difficile"]]
    assert answers(imported(save("a.json", asked(shape, "C", germs)))) == ["c. difficile"]
    graded = asked(in_columns("reader_{}"), "AB", ["ABA", "CBB"])
    assert answers(imported(save("a.json", graded))) == ["a", "b"]
    mixed = asked(shape, "AC") + table({}, {}, {"answer": "B"})[2:]
    assert answers(imported(save("a.json", mixed))) == ["hook", "hook", "b"]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (asked(CHOICES["a list"], [0, 2, 1]), "`choices`, and the answer 0 may count them from"),
        (asked(CHOICES["short"], ["E", "A,C", "B"]), "`opa`, `opb`, `opc`, and the answer 'A,C'"),
        (asked(CHOICES["short"], "A", ["BAO"]), "the letter of one and the text of another"),
        (asked(in_columns("Wahl {}"), "AC"), "letters of the columns `wahl a`, `wahl b`, `wahl c`"),
        (table({"option_a": "hook", "option_c": "bag", "answer": "B"}), "not the letter of one"),
        (table({"options": "hook or bag", "answer": "A"}), "needs them as a JSON list"),
        (asked(CHOICES["bare letters"], ["The answer is A"]), "`a`, `b`, `c`, and the answer 'The"),
        (asked(CHOICES["bare letters"], ["A,B", "a and c"]), "`a`, `b`, `c`, and the answer 'A,B'"),
        (asked(numbered_answers, "ABC"), "the columns `answer1`, `answer2`, `answer3`"),
        (asked(numbered_answers, "123"), "the columns `answer1`, `answer2`, `answer3`"),
    ],
    ids=range(10),
)
def test_a_choice_that_cannot_be_told_is_refused(rows, cause, capsys):
    assert cause in refusal(capsys, save("all.json", rows))


@pytest.mark.parametrize(
    ("said", "others"),
    [
        ("123", {"num_options": 4}),
        ("123", {"n_candidates": 4}),
        ("121", {"a": 12, "b": -3.5}),
        ("123", {"options": "0 1 2 3"}),
        ("123", {"tool_1": "hook", "tool_2": "bag", "tool_3": "clip"}),
        ("ABC", {"treatment_options": "resect, watch"}),
        ("ABC", numbered_answers("ABB")),
        ("YN", {"options": "yes/no"}),
        ("TF", {"options": ["true", "false"]}),
    ],
)
def test_answers_stay_beside_columns_that_they_do_not_point_at(said, others):
    write_csv(Path("qa.csv"), table(*({"answer": answer, **others} for answer in said)))
    assert answers(read_task(".").rows) == answers(imported("qa.csv")) == list(said.lower())


@pytest.mark.parametrize(
    ("rows", "way_out", "advice"),
    [
        (asked(lambda _: {"opa": "Smith", "opb": "Lee"}, "AB"), "rename them", "`choice_a`"),
        (asked(lambda texts: {"treatment_options": texts}, "AB"), "rename them", "`choices`"),
        (asked(CHOICES["a list"], "12"), "rename them", "--value"),
        (table({"type": "test_result"}, {"type": "finding"}), "reword such", "--column split="),
    ],
    ids=range(4),
)
def test_a_doubtful_column_is_refused_with_the_harmless_way_out_first(
    rows, way_out, advice, capsys
):
    message = refusal(capsys, save("all.json", rows))
    assert message.index(way_out) < message.index(advice)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("procedure", ["urease_test", "biopsy"]),
        ("source", ["stress test", "stress"]),
        ("annotator", ["Val", "Tom"]),
    ],
)
def test_a_medical_test_or_a_person_is_no_split(name, values):
    write_csv(Path("qa.csv"), table(*({name: value} for value in values)))
    assert not read_task(".").marks_splits and len(imported("qa.csv")) == 2


def test_the_mark_of_an_image_inside_a_sentence_becomes_words():
    marked = ["What is in <image>?", "What is in the <IMAGE 1>?", "Is [image] blurred?"]
    write_csv(Path("qa.csv"), table(*({"question": q} for q in [*marked, "Which tool <image>"])))
    meant = [*2 * ["What is in the image?"], "Is the image blurred?", "Which tool"]
    for rows in (read_task(".").rows, imported("qa.csv")):
        assert [row.question for row in rows] == meant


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
    (remedy,) = re.findall(r"with (--column split=wording [^.]*)\.", refusal(capsys, file, *more))
    assert [r.split for r in imported(file, *shlex.split(remedy))] == ["train", "train", "test"]


def test_a_task_that_is_read_directly_trains_on_no_row_that_a_value_holds_out():
    write_csv(Path("qa.csv"), table({"part": "main"}, {"part": "held_out_site"}))
    with pytest.raises(LogitbankError, match="`part` seems to hold rows out, as line 3 has"):
        read_task(".")
    write_csv(Path("qa.csv"), table({"group": "train_video1"}, {"group": "test_video1"}))
    with pytest.raises(LogitbankError, match="`group` seems to hold rows out"):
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


def copy(**places):
    """Each animal's image, at a path."""
    for name, place in places.items():
        Path(place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(f"{name}.png", place)


def shown(rows):
    """The animal whose image each row has."""
    return [
        next(n for n in NAMES if open_image(Path(f"{n}.png")) == open_image(r.path)) for r in rows
    ]


def test_a_table_of_labels_is_asked_one_question(capsys):
    labels = [{"image": f"{n}.png", "finding": n, "classification": "animal"} for n in NAMES]
    arguments = [save("labels.json", labels), "--column=answer=finding"]
    assert refusal(capsys, *arguments).endswith("as with --question TEXT.\n")
    assert "has a question" in refusal(capsys, save("qa.json", table({})), "--question=What?")
    for source in (arguments, [save("map.json", {f"{n}.png": n for n in NAMES})]):
        rows = imported(*source, "--question=What?")
        assert answers(rows) == shown(rows) == NAMES and {r.question for r in rows} == {"What?"}


@pytest.mark.parametrize(
    "place", ["all/{split}/{label}", "all/{label}/{split}", "x_{split}/{label}"]
)
def test_folders_give_labels_and_splits(place, capsys):
    splits = dict(zip(NAMES, ["train", "train", "valid", "Test"], strict=True))
    copy(**{n: f"set/{place.format(split=s, label=n)}/0.png" for n, s in splits.items()})
    copy(ant="set/stray.png", bee="set/.thumbnails/a/b/0.png")
    noise_image(Path("set/unlabelled/0.png"), 9)
    assert "give --question TEXT" in refusal(capsys, "set")
    for out in ("set/first", "set/second"):
        rows = imported("set", "--question=What?", out=out)
        found = {row.answer: row.split for row in rows}
        assert found == dict(zip(NAMES, ["train", "train", "val", "test"], strict=True))
        assert answers(rows) == shown(rows) and len(read_task(out).unlabelled) == 1
        assert [row["image"] for row in read_csv(Path(out, "left-out.csv"))] == ["stray.png"]


def test_of_folders_within_folders_the_user_says_which_are_labels(capsys):
    copy(ant="set/ant/p1/0.png", bee="elsewhere/p2/0.png")
    Path("set/bee").symlink_to("../elsewhere")
    Path("set/ant/loop").symlink_to("..")
    Path("set/also-ant").symlink_to("ant")
    assert "folder1 has ant, bee; folder2 has p1, p2" in refusal(capsys, "set", "--question=What?")
    rows = imported("set", "--question=What?", "--column=answer=folder1", "--column=group=folder2")
    assert [(row.answer, row.group) for row in rows] == [("ant", "p1"), ("bee", "p2")]


def halves(names, key="question_id"):
    """Questions, and their answers in the opposite order. The ids count from 0."""
    questions = [{key: n, "image": f"{a}.png", "question": "Which?"} for n, a in enumerate(names)]
    return questions, [{"question_id": n, "answer": a} for n, a in enumerate(names)][::-1]


def test_questions_and_answers_are_joined_within_each_split(capsys):
    files = []
    for split, names in (("train", NAMES[:2]), ("test", NAMES[2:])):
        questions, said = halves(names)
        files.append(save(f"questions_{split}.json", {"info": {}, "questions": questions}))
        files.insert(0, save(f"answers_{split}.json", {"annotations": said}))
    assert "give both" in refusal(capsys, "questions_train.json")
    assert "of its split" in refusal(capsys, "questions_train.json", "answers_test.json")
    rows = imported(*files)
    assert answers(rows) == shown(rows) == NAMES
    assert [row.split for row in rows] == ["train", "train", "test", "test"]


def test_halves_in_one_file_or_with_the_split_in_the_answers_names_are_joined(capsys):
    questions, said = halves(NAMES, key="id")
    extra = {"question_id": 9, "answer": "eel"}
    rows = imported(save("both.json", {"questions": questions, "answers": [extra, *said[1:]]}))
    assert answers(rows) == shown(rows) == NAMES[:3]
    reasons = [row["reason"] for row in read_csv(Path("task/left-out.csv"))]
    assert reasons == ["no answer has the id 3", "no question has the id 9"]
    rows = imported(
        save("q.json", questions), save("test.json", said[:1]), save("train.json", said[2:])
    )
    assert [row.answer for row in rows if row.split == "test"] == ["dog"] and len(rows) == 3


def test_halves_that_do_not_fit_are_refused(capsys):
    questions, said = halves(NAMES)
    save("q.json", questions)
    assert "the id 3 of record 1 again" in refusal(capsys, "q.json", save("a.json", 2 * said))
    assert "Both a.json and b.json" in refusal(
        capsys, "q.json", save("a.json", said), save("b.json", said)
    )
    other = [row | {"image": "dog.png"} for row in said]
    assert "'ant.png' in one and 'dog.png'" in refusal(capsys, "q.json", save("a.json", other))


def test_a_number_finds_the_image_whose_name_ends_in_it():
    copy(ant="set/scope_train_07.png", bee="set/scope_train_17.png", cat="set/scope_test_007.png")
    copy(dog="set/mask_train_3.png")
    save("train.json", table({"image": 7}, {"image": 17}, {"image": 3}))
    save("test.json", table({"image": 7, "answer": "cat"}))
    rows = imported("train.json", "test.json", "--images=set")
    assert answers(rows) == shown(rows) == NAMES[:3]


@pytest.mark.parametrize(
    "cell",
    [
        "https://example.org/pictures/{}%20(1).png?signature=a/b.jpg#top",
        "s3://bucket/{} (1).png",
        "/data/upload/3/0a1b2c3d-{}_1.png",
        "0a1b2c3d-{}_1.png",
        "/data/local-files/?d=scans%2F{}%20%281%29.png",
    ],
)
def test_a_url_or_an_upload_finds_the_local_file(cell):
    copy(**{name: f"set/local/{name} (1).png" for name in NAMES})
    rows = imported(save("set/all.json", table(*({"image": cell.format(n)} for n in NAMES))))
    assert answers(rows) == shown(rows) == NAMES


def test_a_url_takes_no_other_videos_frame_and_no_split_is_lost(capsys):
    copy(ant="set/v1/0.png", bee="set/v1/1.png")
    urls = [{"image": f"https://example.org/{end}.png"} for end in ("v1/0", "v1/1", "v2/0")]
    files = save("train.json", table(*urls[:2])), save("test.json", table(urls[2]))
    message = refusal(capsys, *files, "--images=set")
    assert "none is ever downloaded" in message and "v2/0.png is not in" in message
    save("train.json", table({}, {}, {}))
    assert "Most of the 1 test row " in refusal(
        capsys, "train.json", save("test.json", table({"image": "x"}))
    )


def test_label_studios_export_gives_what_people_entered(capsys):
    def entered(text, **more):
        result = {"from_name": "answer", "type": "choices", "value": {"choices": [text]}}
        return {"result": [result], **more}

    annotations = [
        [entered("ant"), entered("ant")],
        [entered("eel", was_cancelled=True), entered("bee")],
        [entered("cat"), entered("eel")],
        [],
    ]
    tasks = [
        {"data": {"image": f"/data/upload/1/{name}.png", "question": "Which?"}, "annotations": made}
        | {"predictions": [entered(name)]}
        for name, made in zip(NAMES, annotations, strict=True)
    ]
    rows = imported(save("export.json", tasks))
    assert answers(rows) == shown(rows) == NAMES[:2]
    assert "record 3: the answer is a list" in capsys.readouterr().out


def test_an_earlier_imports_copies_are_not_taken_for_the_images():
    copy(**{name: f"set/pictures/{name}.png" for name in NAMES})
    Path("set/pictures/source.json").write_text("not ours")
    save("set/all.json", table({}, {}))
    for out in ("set/first", "set/tasks/second"):
        assert shown(imported("set/all.json", out=out)) == NAMES[:2]
