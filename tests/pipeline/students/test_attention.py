"""Boxes guide where a student looks, and it can show where that is."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import edit_rows, read_csv, write_csv
from PIL import Image
from projects import run, run_stages, set_params, state_of

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.api import Model, Trainer, read_task
from logitbank.pipeline.data.boxes import boxes_of, iou
from logitbank.pipeline.data.images.stills import load_image, view_of
from logitbank.pipeline.methods import Method
from logitbank.pipeline.students.attention import box_losses, box_of
from logitbank.pipeline.students.checkpoint import Checkpoint

COLOURS = {"red": (255, 0, 0), "blue": (0, 0, 255), "green": (0, 255, 0), "white": (255, 255, 255)}
SIZE = (96, 48)
ENCODER = """
import torch

class Colours(torch.nn.Module):
    image_size = 24

    def forward(self, pixels):
        return torch.cat([pixels, 1 - pixels], dim=1)

load = Colours
"""


def squares(folder, colours=("red", "blue"), seed=0, boxed=True):
    """Every image has a patch of each colour. No answer needs the image, so only a box can lead."""
    chance, rows, folder = np.random.default_rng(seed), [], Path(folder)
    folder.mkdir()
    for n in range(36):
        pixels = chance.integers(0, 90, (*SIZE[::-1], 3), np.uint8)
        for colour, cell in zip(colours, chance.permutation(9), strict=False):
            x, y = 32 * (cell % 3), 16 * (cell // 3)
            pixels[y : y + 16, x : x + 32] = COLOURS[colour]
            box = {"x1": x, "y1": y, "x2": x + 32, "y2": y + 16} if boxed else {}
            row = {"image": f"{n}.png", "question": f"Is the {colour} there?", "answer": colour}
            rows.append(row | {"split": "train" if n < 30 else "test"} | box)
        Image.fromarray(pixels).save(folder / f"{n}.png")
    write_csv(folder / "qa.csv", rows)
    (folder / "published-overlap.txt").touch()
    return folder


def trainer(method="ft", views=0, student=None, **train):
    Path("colours.py").write_text(ENCODER)
    return Trainer(
        method,
        student=student or {"width": 32, "dropout": 0.1},
        features={"encoder": "colours.py", "grid": 6, "views": views},
        train={"epochs": 30, "rate": 0.02, "batch_size": 16, **train},
        bank="bank",
    )


def overlap(model, task):
    rows = read_task(task).split("test")
    found = [model.look(row.path, row.question).box for row in rows]
    return iou(np.array(found, float), np.array([row.box for row in rows])).mean()


def test_even_attention_on_a_rectangle_gives_that_rectangle_and_no_loss():
    attention, box = torch.zeros(1, 5, 5), torch.tensor([[0.2, 0.6, 1.0, 0.8]])
    attention[0, 3, 1:] = 0.25
    torch.testing.assert_close(box_of(attention.flatten(1)), box)
    there, elsewhere = (box_losses(a.reshape(1, 1, 25), box) for a in (attention, attention.mT))
    assert abs(there) < 1e-2 and elsewhere > 2


@pytest.mark.parametrize("box", [4 * [torch.nan], [0.4, 0.4, 0.4, 0.4], [1, 0, 1, 1], 4 * [0]])
def test_a_missing_or_empty_box_gives_finite_gradients(box):
    scores = torch.randn(1, 2, 25, requires_grad=True)
    loss = box_losses(scores.softmax(2), torch.tensor([box], dtype=torch.float32))
    loss.backward()
    assert scores.grad.isfinite().all() and bool(scores.grad.any()) == (box[0] == box[0])


def test_a_box_moves_with_its_view():
    for row in read_task(squares("task")).rows[:20:2]:
        view = np.asarray(view_of(load_image(row), row.image_key, 2)).astype(int)
        ys, xs = np.nonzero(view[..., 0] - view[..., 1:].max(2) > 1.1 * np.ptp(view, 2).max() / 1.3)
        red = np.divide([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], 2 * view.shape[1::-1])
        np.testing.assert_allclose(boxes_of([row], 2)[0], red, atol=1e-6)


def test_a_view_that_cuts_a_box_off_has_none():
    row = replace(read_task(squares("task")).rows[0], box=(0, 0, 1, 1))
    assert np.isnan([boxes_of([row], view)[0, 0] for view in range(9)]).tolist().count(True) > 4


class OwnPass(Method):
    """It never calls the loss of its base class."""

    name = "own-pass"

    def loss(self, student, batch):
        logits = student(batch.patches, batch.questions)
        return torch.nn.functional.cross_entropy(logits, batch.labels)


@pytest.mark.parametrize(("method", "views"), [("ft", 0), ("ft", 1), (OwnPass, 0)])
def test_boxes_teach_where_to_look_under_any_method(method, views):
    task = squares("task")
    guided = trainer(method, views).train_step(task, "guided")
    unguided = trainer(method, views, box_weight=0).train_step(task, "unguided")
    assert overlap(guided, task) > 0.7 and overlap(unguided, task) < 0.4


@pytest.mark.parametrize("method", ["er", "lmt-recall"])
def test_a_later_task_without_boxes_leaves_the_first_ones(method):
    first, second = squares("a"), squares("b", ("green", "white"), seed=1, boxed=False)
    start = trainer(method).train_step(first, "1")
    model = trainer(method).train_step(second, "2", after=start)
    assert overlap(model, first) > 0.7
    if method == "er":
        assert (~state_of(Checkpoint("2"))["boxes"].isnan()).sum() == 4 * 60
        trainer(method, box_weight=2).train_step(second, "heavier", after=start)
        assert Checkpoint("heavier").files != Checkpoint("2").files
    else:
        row = read_task(first).split("test")[0]
        assert model.look(row.path, row.question).box == start.look(row.path, row.question).box


def test_a_moved_box_trains_again_and_an_unused_one_does_not():
    task = squares("task")

    def runs():
        kinds = {}, {"box_weight": 0}, {"student": {"kind": "light"}}
        return [
            Checkpoint(trainer(epochs=1, **k).train_step(task, "out").folder).run for k in kinds
        ]

    before = runs()
    edit_rows(task, lambda rows: [rows[0] | {"x2": 95}, *rows[1:]])
    assert [old == new for old, new in zip(before, runs(), strict=True)] == [False, True, True]


def test_the_report_ask_and_explain_show_where_it_looks(capsys):
    task = squares("task")
    Path("encoders").mkdir()
    Path("encoders/colours.py").write_text(ENCODER)
    assert run("init", ".", "--task", task, "--method", "ft") == 0
    set_params(features={"encoder": "colours", "grid": 6}, train={"rate": 0.02, "batch_size": 8})
    run_stages()
    student, row = "work/step-1/models/ft/seed-0", read_task(task).split("test")[0]
    (line,) = read_csv(Path("results/tables/boxes.csv"))
    measured = overlap(Model(student, "encoders"), task)
    # `look` rounds its box to whole pixels, which here gains it about 0.03.
    assert measured > 0.6 and float(line["task"].split()[0]) == pytest.approx(measured, abs=0.05)

    asked = "ask", student, row.path, row.question, "--code", "encoders", "--json", "--picture"
    capsys.readouterr()
    assert run(*asked, "seen.png") == 0
    x1, y1, x2, y2 = json.loads(capsys.readouterr().out)["box"]
    assert iou(np.array([x1, y1, x2, y2], float), np.array(row.box)) > 0.5
    seen, image = (np.asarray(Image.open(path), float) for path in ("seen.png", row.path))
    assert seen[(y1 + y2) // 2, (x1 + x2) // 2, 0] > 200 and np.median(seen / (image + 1)) < 0.5
    assert run(*asked, row.path) == 1 and load_image(row)
    assert run("explain", "--step", 1) == 0

    edit_rows(
        task, lambda rows: [rows[0] | {"x1": 0.1, "y1": 0.1, "x2": 0.5, "y2": 0.5}, *rows[1:]]
    )
    assert run("check", task) == 1 and "line 2" in capsys.readouterr().out
    assert run("survey") == 1 and "line 2: the box is smaller" in capsys.readouterr().err
    set_params(train={"box_weight": 0})
    run_stages()
    assert float(read_csv(Path("results/tables/boxes.csv"))[0]["task"].split()[0]) < 0.4


def test_a_student_without_attention_says_so():
    row = read_task(task := squares("task")).rows[0]
    model = trainer(student={"kind": "light"}, epochs=1).train_step(task, "out")
    with pytest.raises(LogitbankError, match="cannot show where it looks"):
        model.look(row.path, row.question)
    assert np.isnan(boxes_of([replace(row, size=None)])).all()
