"""Boxes and their scores, by hand."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import made_up_rows
from PIL import Image

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.boxes import (
    box_scores,
    boxes_of,
    giou,
    iou,
    plus_one_iou,
    question_only_boxes,
)
from logitbank.pipeline.data.task import read_task


@pytest.mark.parametrize("array", [np.array, torch.tensor])
@pytest.mark.parametrize(
    ("other", "true", "general", "plus_one"),
    [
        ((0.1, 0.1, 0.3, 0.3), 1, 1, 1),
        ((0.2, 0.2, 0.4, 0.4), 1 / 7, 1 / 7 - 2 / 9, 1.21 / 1.67),
        ((0.1, 0.1, 0.2, 0.3), 1 / 2, 1 / 2, 1.32 / 1.44),
        ((0.4, 0.1, 0.6, 0.3), 0, -1 / 5, 0.6),
        ((0.4, 0.4, 0.6, 0.6), 0, -17 / 25, 0.81 / 2.07),
        ((0.2, 0.2, 0.2, 0.2), 0, 0, 1 / 1.44),
    ],
)
def test_measures_match_boxes_worked_by_hand(array, other, true, general, plus_one):
    boxes = array([0.1, 0.1, 0.3, 0.3]), array(other)
    for pair in (boxes, boxes[::-1]):
        found = [float(measure(*pair)) for measure in (iou, giou, plus_one_iou)]
        assert found == pytest.approx([true, general, plus_one], abs=1e-6)


def test_the_floor_is_each_questions_median_box_over_rows_that_have_one():
    asked, unasked = made_up_rows([0])
    boxes = np.float32([[0, 0, 0.2, 0.2], [0, 0, 0.4, 0.4], [0, 0, 1, 1], 4 * [math.nan]])
    training = [*3 * [replace(asked, box=(0, 0, 9, 9))], unasked]
    floor = question_only_boxes(training, boxes, [asked, unasked])
    np.testing.assert_allclose(floor, 2 * [[0, 0, 0.4, 0.4]])
    assert box_scores(boxes[[0, 3]], floor)["miou"] == pytest.approx(0.25)
    assert box_scores(boxes[3:], floor[:1])["miou"] is None


def test_boxes_are_shares_of_the_upright_image_and_misread_ones_are_refused():
    (exif := Image.Exif())[0x0112] = 6
    Path("task").mkdir()
    Image.new("RGB", (40, 20)).save("task/a.jpg", exif=exif)
    Path("task/qa.csv").write_text(
        "image,question,answer,x1,y1,x2,y2\na.jpg,Where?,top,-2,10,10,44"
    )
    (row,) = read_task("task").rows
    np.testing.assert_allclose(boxes_of([row]), [[0, 0.25, 0.5, 1]])
    for box, cause in {
        (0.1, 0.1, 0.5, 1): "not in shares",
        (30, 0, 38, 9): "outside its 20 × 40",
        (0, 0, 0, 0): "leave its cells empty",
        (-1, -1, -1, -1): "leave its cells empty",
    }.items():
        with pytest.raises(LogitbankError, match=f"line 2.*{cause}"):
            boxes_of([replace(row, box=box)])
