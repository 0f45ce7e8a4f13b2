"""`import table`, on tables in the shapes that they are published in."""

import io
import json
import re
import shlex
from pathlib import Path
from unittest import mock

import pandas as pd
import pyarrow.parquet
import pytest
from helpers import NAMES, noise_image, read_csv, save, write_csv
from PIL import Image
from projects import run

from logitbank.pipeline.data.images.stills import open_image, read_image
from logitbank.pipeline.data.prepared import Prepared
from logitbank.pipeline.data.scores import scores_on
from logitbank.pipeline.data.task import read_task


def records(names=NAMES, **more):
    return [{"image": f"{n}.png", "question": "Which?", "answer": n, **more} for n in names]


def imported(*arguments):
    assert run("import", "table", *arguments, "--out", "task") == 0
    return read_task("task").rows


def refusal(capsys, *arguments):
    assert run("import", "table", *arguments, "--out", "task") == 1 and not Path("task").exists()
    return capsys.readouterr().err


def shows_its_answer(rows):
    return bool(rows) and all(
        open_image(r.path) == open_image(Path(f"{r.answer}.png")) for r in rows
    )


@pytest.mark.parametrize(
    ("training", "testing"),
    [
        ("train.json", "test.json"),
        ("trainset.json", "TestSet.json"),
        ("vqa_train_v2.json", "vqaTest2019.json"),
        ("train-00000-of-00001-ab12.json", "test-00000-of-00001-cd34.json"),
        ("training/qa.json", "testing/qa.json"),
    ],
)
def test_each_file_has_the_split_in_its_name(training, testing):
    files = save(training, records(NAMES[:3])), save(testing, records(NAMES[3:], extra="x"))
    rows = imported(*files, "--images", ".")
    assert [row.split for row in rows] == [*3 * ["train"], "test"] and shows_its_answer(rows)


def test_a_test_file_is_never_trained_on_and_a_training_file_alone_is_divided():
    assert {row.split for row in imported(save("test.json", records()))} == {"test"}
    for arguments in ([save("train.json", records())], ["--split", "drawn=test.json"]):
        imported(*arguments)
        assert not read_task("task").marks_splits


def test_marks_within_a_file_count_unless_they_contradict_its_name(capsys):
    marked = records(NAMES[:2], subset="train") + records(NAMES[2:3], subset="val")
    save("test.json", records(NAMES[3:]))
    assert "record 1 is marked as train" in refusal(capsys, save("a_test.json", marked))
    assert "but not more.json" in refusal(capsys, "test.json", save("more.json", records()))
    assert "two splits" in refusal(capsys, "test.json", save("trainval.json", records()))
    rows = imported(save("train.json", marked), "test.json")
    assert [row.split for row in rows] == ["train", "train", "val", "test"]
    rows = imported("--split=train=a_test.json", "--split=val=test.json")
    assert [row.split for row in rows] == [*3 * ["train"], "val"]


def test_the_remedy_in_each_refusal_works(capsys):
    rows = [{"Picture": r["image"], **r, "part": "test_para"} for r in records()]
    save("all.json", [{k: v for k, v in row.items() if k != "image"} for row in rows])
    arguments = ["all.json", "--column", "split=part"]
    for _ in range(2):
        (remedy,) = re.findall(r"as with (--.*)\.$", refusal(capsys, *arguments).strip())
        arguments += shlex.split(remedy)
    assert {row.split for row in imported(*arguments)} == {"test"}


def test_values_are_rewritten_rows_are_chosen_and_other_columns_are_kept(capsys):
    rows = records(NAMES[:2], kind="Free", lang="en", tags=["a", 1], note="one\nsum,a,b,c,d,e,f,g")
    rows += records(NAMES[2:3], kind="test_free", lang="EN") + records(NAMES[3:], lang="zh")
    options = ["--column=split=kind", "--value=kind:free=train", "--value=split:test_free=test"]
    save("all.json", [row | {"label": "=" + row["answer"], "form": "Open"} for row in rows])
    assert "Did you mean 'en'" in refusal(capsys, "all.json", "--only=lang=eng")
    options += ["--only=lang=en", "--column=answer=label", "--column=type=form"]
    rows = imported("all.json", *options)
    assert [(r.answer, r.split, r.type) for r in rows][1:] == [
        ("=bee", "train", "open"),
        ("=cat", "test", "open"),
    ]
    first = read_csv(Path("task/qa.csv"))[0]
    assert (first["answer (source)"], first["tags"], first["lang"]) == ("ant", '["a", 1]', "en")


def test_leaving_a_row_out_decodes_no_image_again():
    save("train.json", [*records(), records()[0] | {"question": " "}])
    with mock.patch("logitbank.pipeline.data.task.read_image", wraps=read_image) as decoding:
        assert run("import", "table", "train.json", "--out", "task") == 0
    assert len(read_csv(Path("task/left-out.csv"))) == 1 and decoding.call_count == len(NAMES)


def test_rows_that_cannot_be_used_are_counted_and_listed(capsys):
    Path("broken.png").write_text("no image")
    bad = [{"answer": None}, {"image": "absent.png"}, {"image": "broken.png"}, {"question": " "}]
    save("train.json", records(NAMES[:3]) + [records()[0] | change for change in bad[:3]])
    save("test.json", [records()[3], records()[3] | bad[3]])
    assert len(imported("train.json", "test.json")) == 4
    out = capsys.readouterr().out
    assert "2 rows with a missing or unreadable image (2 train)" in out
    assert "test.json, record 2: the question is empty" in out
    left_out = read_csv(Path("task/left-out.csv"))
    assert [row["where"][-1] for row in left_out] == list("4562")
    assert str(Path("broken.png").resolve()) in left_out[2]["reason"]
    assert sorted(path.stem for path in Path("task/images").iterdir()) == NAMES


@pytest.mark.parametrize(
    "cell", ["{}", "{}.png", "{}.jpg", "{}.PNG", "set/{}", "C:\\data\\all\\set\\{}.png"]
)
def test_images_are_found_by_stem_and_in_folders(cell):
    for name in NAMES:
        Path("all/set").mkdir(parents=True, exist_ok=True)
        Path(f"all/set/{name}.png").write_bytes(Path(f"{name}.png").read_bytes())
    save("all/qa.json", [row | {"image": cell.format(row["answer"])} for row in records()])
    for _ in range(2):
        assert run("import", "table", "all/qa.json", "--out", "all/task") == 0
        rows = read_task("all/task").rows
        assert len(rows) == 4 and shows_its_answer(rows)


def test_a_missing_image_is_not_replaced_by_another_of_its_name(capsys):
    for n, name in enumerate(NAMES):
        noise_image(Path(f"set/masks/{name}.png"), 10 + n)
        if n:
            noise_image(Path(f"set/images/{name}.png"), n)
    save("set/ids.json", [row | {"image": row["answer"]} for row in records()])
    assert "may be" in refusal(capsys, "set/ids.json")
    videos = [row | {"image": f"video{n}/bee.png"} for n, row in enumerate(records())]
    assert "is not in" in refusal(capsys, save("videos.json", videos), "--images", "set/images")
    save("set/paths.json", [row | {"image": f"images/{row['image']}"} for row in records()])
    for arguments in (["set/paths.json"], ["set/ids.json", "--images", "set/images"]):
        rows = imported(*arguments)
        assert len(rows) == 3 and shows_its_answer(rows)


@pytest.mark.parametrize("path", [None, "same.png", "../../up/{}.png"])
def test_images_inside_parquet_are_written_out_once(path):
    rows = [
        row | {"image": {"bytes": Path(row["image"]).read_bytes(), "path": path and path.format(n)}}
        for n, row in enumerate(records())
    ]
    pd.DataFrame(2 * rows).assign(mask=b"\x00").to_parquet("all.parquet")
    found = imported("all.parquet")
    assert len(found) == 8 and shows_its_answer(found)
    assert (
        len(list(Path("task").rglob("*.png"))) == 4
        and "mask" not in read_csv(Path("task/qa.csv"))[0]
    )


def test_a_task_with_images_inside_its_table_is_sent_to_import(capsys):
    Image.new("RGB", (4, 4)).save(content := io.BytesIO(), "PNG")
    pd.DataFrame([records()[0] | {"image": content.getvalue()}]).to_parquet("qa.parquet")
    assert run("check", ".") == 1
    assert "record 1: the image is inside the table" in capsys.readouterr().out


def turns(row, speaker="from", text="value", roles=("human", "gpt")):
    said = f"<image>\n{row['question']}", row["answer"]
    return [{speaker: role, text: own} for role, own in zip(roles, said, strict=True)]


def asked(row):
    return {name: row[name] for name in ("question", "answer")}


FRAME = pd.DataFrame(records())
SHAPES = {
    "wrapped": {"info": {"year": 2020}, "licences": [{"id": 1}], "data": records()},
    "by id": {f"q{n}": row for n, row in enumerate(records())},
    "by image": {row["image"]: [asked(row)] for row in records()},
    "by image, one each": {row["image"]: asked(row) for row in records()},
    "nested": [{"image": row["image"], "qa_pairs": [asked(row)]} for row in records()],
    "columns as lists": FRAME.to_dict("list"),
    **{o: json.loads(FRAME.to_json(orient=o)) for o in ("columns", "index", "split", "table")},
    "llava": [{"image": row["image"], "conversations": turns(row)} for row in records()],
    "messages": [
        {"images": [r["image"]], "messages": turns(r, "role", "content", ("user", "assistant"))}
        for r in records()
    ],
}


@pytest.mark.parametrize("shape", [*SHAPES, "lines"])
def test_the_usual_json_shapes_give_the_same_rows(shape):
    lines = "\n".join(map(json.dumps, records()))
    Path("all.json").write_text(json.dumps(SHAPES[shape]) if shape in SHAPES else lines)
    rows = imported("all.json")
    assert [row.question for row in rows] == 4 * ["Which?"] and shows_its_answer(rows)


def test_json_by_split_and_conversations_of_several_turns(capsys):
    first, second, third, _ = records()
    talk = [*turns(first), {"from": "human", "value": "Legs?"}, {"from": "gpt", "value": 6}]
    document = {
        "train": [{"image": "ant.png", "conversations": talk}, second],
        "test": [third, {"video": "a.mp4", "conversations": talk[2:]}],
    }
    rows = imported(save("all.json", document))
    assert [(row.answer, row.split) for row in rows] == [
        *((answer, "train") for answer in ("ant", "6", "bee")),
        ("cat", "test"),
    ]
    assert "it is about a video" in capsys.readouterr().out


def test_a_list_of_answers_accepts_any_of_them(capsys):
    save("test.json", [row | {"answer": [row["answer"], "Rib #3"]} for row in records()])
    assert "--column also_accepted=answer" in refusal(capsys, "test.json")
    rows = imported("test.json", "--column=also_accepted=answer")
    assert scores_on(rows, ["ant", "rib #3", "rib", "bee"])["accuracy"] == 0.5


def test_types_and_accepted_answers_are_prepared_and_count_in_the_floor():
    rows = records(NAMES[:1], split="train", also_accepted="", type="Organ")
    rows += records(NAMES[1:], split="test", also_accepted="Ant#wasp", type="plane")
    write_csv(Path("qa.csv"), rows)
    prepared = Prepared(Path("out"))
    prepared.write(read_task("."))
    assert {(r.type, r.also_accepted) for r in prepared.rows("test")} == {
        ("plane", ("ant", "wasp"))
    }
    assert prepared.floor("test")["accuracy"] == 1


@pytest.mark.parametrize("name", ["eval.json", "holdout.json", "more.json"])
def test_a_file_beside_a_training_file_is_not_trained_on_unasked(name, capsys):
    files = save("train.json", records(NAMES[:2])), save(name, records(NAMES[2:]))
    assert "--split" in refusal(capsys, *files)


def test_a_split_is_read_from_a_folder_a_key_or_a_field_beside_the_records(capsys):
    Path("hub/train").mkdir(parents=True)
    for file in (
        save("hub/test/0000.json", records()),
        save("a.json", {"test_public": records(split="train")}),
        save("b.json", {"dataset_type": "test", "data": records()}),
    ):
        assert {row.split for row in imported(file, "--images=.")} == {"test"}
    save("c.json", {"train": records(NAMES[:2]), "eval": records(NAMES[2:])})
    assert [row.split for row in imported("c.json", "--value=split:eval=val")][1:3] == [
        "train",
        "val",
    ]


def test_each_split_takes_its_own_folders_images(capsys):
    for split, name in (("train", "ant"), ("test", "bee")):
        Path("set", split).mkdir(parents=True)
        Path("set", split, "0.png").write_bytes(Path(f"{name}.png").read_bytes())
        save(f"set/{split}.json", records([name], image="0.png"))
    save("other.json", records(["bee"], image="test/0.png"))
    assert "is not in" in refusal(capsys, "other.json", "--images=set/train")
    assert shows_its_answer(imported("set/train.json", "set/test.json"))
    assert "0.png is taken to be" in capsys.readouterr().out


def test_every_list_of_questions_is_read_with_the_outer_id():
    inner = [{"id": "dog", "question": "Which?", "answer": "ant"}]
    save("all.json", [{"id": "ant", "open": inner, "closed": inner}])
    rows = imported("all.json", "--column=image=id")
    assert len(rows) == 2 and shows_its_answer(rows)


def test_several_peoples_answers_are_one_row_with_the_commonest():
    answers = [{"answer": name} for name in ("bee", "ant", "ant")]
    save("all.json", [{"image": "ant.png", "question": "Which?", "answers": answers}])
    (row,) = imported("all.json", "--column=answer=answers", "--column=also_accepted=answers")
    assert (row.answer, row.also_accepted) == ("ant", ("bee",))


def test_the_hubs_numbered_classes_get_their_names():
    features = {"answer": {"_type": "ClassLabel", "names": NAMES}}
    table = pyarrow.Table.from_pylist([row | {"answer": n} for n, row in enumerate(records())])
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(table.replace_schema_metadata(metadata), "all.parquet")
    assert shows_its_answer(imported("all.parquet"))
