"""Reading qa.csv and images."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import REPOSITORY, noise_image, write_csv
from PIL import Image

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.images.stills import load_image, open_image
from logitbank.pipeline.data.rows import answer_name
from logitbank.pipeline.data.scores import Floor
from logitbank.pipeline.data.task import read_task, scan_task

CLEAN = "image,question,answer,split\nim/a.png,Où est-il?,NA,train\nim/a.png,How many?,0,val\n"
STREAM = REPOSITORY.parent / "shared" / "data" / "stream"


def read(text):
    noise_image(Path("im/a.png"), 0)
    Path("qa.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return [(r.image, r.question, r.answer, r.split) for r in read_task(".").rows]


VARIANTS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "header case": CLEAN.replace("image,question", "Image, QUESTION "),
    "title": "Our study, 2026\n\n" + CLEAN,
    "empty rows": CLEAN.replace("train\n", "train\n\n,,,\n"),
    "extra column": CLEAN.replace("\n", ",note\n"),
    "R's empty boxes": CLEAN.replace("split", "split,x1,y1,x2,y2").replace(
        "val", "val,NA,NA,NA,NA"
    ),
    "trailing commas": CLEAN.replace("\n", ",,\n"),
    "stray spaces": CLEAN.replace(",", " , ").replace("How many", "How\u00a0 many"),
    "decomposed accent": CLEAN.replace("ù", "u\u0300"),
    "Windows paths": CLEAN.replace("/", "\\"),
    "split names": CLEAN.replace("train", "Train").replace("val", "validation"),
}


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_files_as_people_save_them(text):
    assert read(text) == [
        ("im/a.png", "Où est-il?", "na", "train"),
        ("im/a.png", "How many?", "0", "val"),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.encode("cp1252"), "line 2, is not UTF-8"),
        (CLEAN.replace("How many?", "Well, how many?"), "line 3: 5 cells stand under 4"),
        (CLEAN.replace("Où", '"Où'), "line 2: a double quote"),
        ('image,question,answer,notes\nim/a.png,A?,yes,"blurry\nim/a.png,B?,no', "never closed"),
        ("image,question,answer,,\nim/a.png,If so, which?,yes,", "line 2: 5 cells stand under 3"),
        ("image,question,answer,notes\nim/a.png,Left, or right?,left", "the end of the question"),
        (CLEAN.replace(",0,", ",,"), "line 3: the answer is empty"),
        (CLEAN.replace("val", "holdout"), "line 3: the split is 'holdout'"),
        (CLEAN.replace("split", "answer"), "two columns named 'answer'"),
    ],
)
def test_what_is_ambiguous_names_its_cause(text, cause):
    with pytest.raises(LogitbankError, match=cause):
        read(text)


def test_answer_names():
    given = [" Tissue_Manipulation ", "left-Top", "a  _b", "None"]
    assert [*map(answer_name, given)] == ["tissue manipulation", "left-top", "a b", "none"]


@pytest.mark.parametrize("grouped", [False, True])
def test_drawn_splits_divide_no_group_and_do_not_move(grouped):
    def splits(count):
        records = []
        for n in range(count):
            noise_image(Path(f"{n}.png"), n)
            group = {"group": f"video {n // 2}"} if grouped else {}
            records += [{"image": f"{n}.png", "question": q, "answer": "a", **group} for q in "xy"]
        write_csv(Path("qa.csv"), records)
        return [row.split for row in read_task(".").rows]

    drawn, together = splits(200), 4 if grouped else 2
    assert splits(50) == drawn[:100]
    assert all(len(set(drawn[n : n + together])) == 1 for n in range(0, 400, together))
    counts = Counter(drawn)
    assert 240 < counts["train"] < 320 and 40 < counts["test"] < 120 and counts["val"]


def test_images_come_out_as_a_viewer_shows_them():
    Image.fromarray(np.full((2, 2), 0x8000, np.uint16)).save("deep.png")
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save("clear.png")
    Image.new("CMYK", (2, 2), (0, 255, 255, 0)).save("ink.tif")
    Image.new("RGB", (2, 2), "blue").quantize().save("palette.png")
    colours = [
        open_image(Path(n)).getpixel((0, 0))
        for n in ("deep.png", "clear.png", "ink.tif", "palette.png")
    ]
    assert colours == [(128, 128, 128), (255, 255, 255), (255, 0, 0), (0, 0, 255)]
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.new("L", (4, 2)).save("turned.jpg", exif=turned)
    assert open_image(Path("turned.jpg")).size == (2, 4)


def test_an_image_that_changes_after_it_was_keyed_is_refused(task):
    row = read_task(task).rows[0]
    noise_image(row.path, 1)
    with pytest.raises(LogitbankError, match="changed after the task was read"):
        load_image(row)


@pytest.mark.skipif(not STREAM.exists(), reason="the benchmark stream is not beside the checkout")
@pytest.mark.slow
def test_the_question_only_floors_of_the_stream():
    tasks = [read_task(folder) for folder in sorted(STREAM.iterdir())]
    floors = [Floor.of(task.split("train")).scores(task.split("test")) for task in tasks]
    assert [floor["accuracy"] for floor in floors] == pytest.approx(
        [0.377, 0.461, 0.547, 0.352], abs=0.0005
    )


TYPED = pd.DataFrame(
    {
        "Image": ["im/a.png"] * 3,
        "Question": ["A?", "B?", "C?"],
        "Answer": [2, 0, 10],
        "X1": [1.5, None, 0],
    }
).assign(y1=lambda t: t.X1, x2=lambda t: t.X1 + 1, y2=lambda t: t.X1 + 2)
SAVERS = {
    "qa.csv": lambda table, path: table.to_csv(path, sep=";", decimal=",", index=False),
    "qa.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "qa.json": lambda table, path: table.to_json(path, orient="records"),
    "QA.xlsx": lambda table, path: table.to_excel(path, index=False, startrow=2),
    "qa.parquet": lambda table, path: table.to_parquet(path),
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("answers", [[2, 0, 10], ["yes", "NA", "None"]])
def test_every_kind_of_table_gives_text_and_boxes(name, answers):
    noise_image(Path("im/a.png"), 0)
    SAVERS[name](TYPED.assign(Answer=answers), name)
    rows = read_task(".").rows
    assert [row.answer for row in rows] == [str(answer).lower() for answer in answers]
    assert [row.box for row in rows] == [(1.5, 1.5, 2.5, 3.5), None, (0, 0, 1, 2)]


def test_a_whole_number_saved_as_a_float_is_still_that_answer():
    noise_image(Path("im/a.png"), 0)
    TYPED.astype({"Answer": float}).to_parquet("qa.parquet")
    assert [row.answer for row in read_task(".").rows] == ["2", "0", "10"]


def test_a_cell_that_a_spreadsheet_made_a_date_and_a_second_table_are_refused():
    noise_image(Path("im/a.png"), 0)
    TYPED.assign(Answer=pd.Timestamp("2026-01-02")).to_excel("qa.xlsx", index=False)
    with pytest.raises(LogitbankError, match="line 2: the answer was saved as the date"):
        read_task(".")
    with pytest.raises(LogitbankError, match=r"both qa\.csv and qa\.xlsx"):
        read(CLEAN)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('Q?,a,"1,234",0,2000,1', "could be 1234 or 1.234"),
        ("Q?,a,1,2,,", "a box needs four numbers"),
        ("Q?,a,9,9,3,3", "ends before it starts"),
        ("Q" * 2001 + ",a", "2,001 characters, and the limit is 2,000"),
        ("Q?," + "a" * 501, "501 characters, and the limit is 500"),
    ],
    ids=range(5),
)
def test_bad_boxes_and_overlong_text(row, cause):
    with pytest.raises(LogitbankError, match=f"line 2: .*{cause}"):
        read(f"image,question,answer,x1,y1,x2,y2\nim/a.png,{row}\n")


def test_the_limits_on_answers_and_pixels():
    with pytest.raises(LogitbankError, match="20,001 different answers"):
        read("image,question,answer\n" + "".join(f"im/a.png,Q?,{n}\n" for n in range(20_001)))
    Image.new("1", (8001, 8000)).save("huge.png")
    with pytest.raises(LogitbankError, match="8001 × 8000, and the limit is 64 megapixels"):
        read("image,question,answer\nhuge.png,Q?,a\n")


def test_a_workbooks_cells_are_read_as_shown_or_refused():
    noise_image(Path("im/a.png"), 0)
    book = openpyxl.Workbook()
    book.active.append(["image", "question", "answer"])
    for answer in (0.5, "#N/A", "=1+1"):
        book.active.append(["im/a.png", "How much?", answer])
    book.active["C2"].number_format = "0%"
    book.save("qa.xlsx")
    task = scan_task(".")
    assert [row.answer for row in task.rows] == ["50%"]
    assert re.fullmatch(
        "line 3: .*error #N/A line 4: .*formula.*", " ".join(map(str, task.problems))
    )
