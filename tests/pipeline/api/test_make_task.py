"""A task from a DataFrame, or from images in memory."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import holding
from PIL import Image

from logitbank.pipeline.api import LogitbankError, load_image, make_task, read_task


def said(task):
    return [(row.question, row.answer, row.split, row.box) for row in task.rows]


def test_a_dataframe_of_paths_gives_the_rows_of_its_folder(task):
    made = make_task(pd.read_csv(task / "qa.csv"), "made", images=task)
    assert said(made) == said(read_task(task)) and not Path("made/images").exists()
    assert [row.key for row in made.rows] == [row.key for row in read_task(task).rows]


@pytest.mark.parametrize("form", [lambda image: image, np.asarray])
def test_images_in_memory_are_saved_once_with_their_pixels_alone(task, form):
    rows = read_task(task).rows
    images = [load_image(row) for row in rows]
    for image in images:
        image.info["icc_profile"] = b"a patient's name"
    records = [
        {"Image": form(image), "question": row.question, "answer": row.answer, "split": row.split}
        for row, image in zip(rows, images, strict=True)
    ]
    made = make_task(records, "made")
    assert len(list(Path("made/images").iterdir())) == 7 and not holding([b"iCCP"], "made")
    assert all(np.array_equal(load_image(row), images[n]) for n, row in enumerate(made.rows))
    assert images[0].info and make_task(records, "made").rows == made.rows


def test_answers_stay_text_and_a_leak_or_a_foreign_folder_is_refused(task):
    images = [Image.new("RGB", (8, 8), colour) for colour in ("red", "blue")]
    table = pd.DataFrame({"question": ["=How many?"] * 2, "answer": [2.0, 3.0], "image": images})
    made = make_task(table.assign(split=["train", "test"]), "made")
    assert [(row.question, row.answer) for row in made.rows] == [("=How many?", a) for a in "23"]
    with pytest.raises(LogitbankError, match="scores would be too high"):
        make_task(table.assign(split=["train", "test"], image=[images[0]] * 2), "made")
    with pytest.raises(LogitbankError, match="holds files of yours"):
        make_task(table, task)
    with pytest.raises(LogitbankError, match="8-bit or 16-bit"):
        make_task([{"image": np.zeros((8, 8)), "question": "Why?", "answer": "no"}], "made")
