"""One suite for every kind of teacher."""

import functools
from pathlib import Path

import numpy as np
import peft
import pytest
import tiny_contrastive
import tiny_models
import torch
import transformers
from helpers import REPOSITORY, alternating_rows, true_scores

from logitbank.cache.bank import Bank
from logitbank.pipeline.api import Store, import_scores
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.publish import cache_scores
from logitbank.pipeline.scoring.teacher_choice import find_teacher

TOLERANCE = 2e-3
QUESTIONS = ["Where?", "What is the state of the monopolar curved scissors today?"]
ANSWERS = ["left", "left-top", "left-top corner", "no"]
VLMS = [name for name in tiny_models.BUILDERS if name not in ("resnet", "dinov2")]
OTHERS = ["peft", "example", "function", "classifier", "table"]

pytestmark = pytest.mark.parametrize(
    "name", [*tiny_models.cases(VLMS), *tiny_contrastive.NAMES, *OTHERS]
)


def function(images, questions, answers):
    pairs = zip(images, questions, strict=True)
    return [[image.getpixel((0, 0))[0] / len(q + a) for a in answers] for image, q in pairs]


class Classifier(torch.nn.Module):
    answers = ("other", *reversed(ANSWERS))

    def forward(self, images, questions):
        return torch.tensor(function(images, questions, self.answers))


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return alternating_rows(tmp_path_factory.mktemp("task"), QUESTIONS, split="train")


@pytest.fixture(scope="module")
def named(model_folder, rows, tmp_path_factory):
    """What a user would give as the teacher."""

    @functools.cache
    def teacher(name):
        folder = tmp_path_factory.mktemp("teacher") / name
        if name in VLMS:
            return model_folder(name)
        if name in tiny_contrastive.NAMES:
            return tiny_contrastive.save(name, folder)
        if name == "peft":
            base = transformers.AutoModelForImageTextToText.from_pretrained(model_folder("llava"))
            lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
            peft.get_peft_model(base, lora).save_pretrained(folder)
            return folder
        if name == "table":
            return import_scores(rows, ANSWERS, true_scores(rows, ANSWERS), folder).path
        example = REPOSITORY / "examples/teacher.py"
        return {"example": example, "function": function, "classifier": Classifier()}[name]

    return teacher


@pytest.fixture(scope="module")
def scored(named, rows):
    @functools.cache
    def teacher_and_scores(name):
        spec = find_teacher(named(name))
        spec.check(rows, ANSWERS)
        teacher = spec.load()
        return teacher, teacher.score(rows, ANSWERS)

    return teacher_and_scores


def test_a_cell_does_not_depend_on_its_neighbours(scored, rows, name):
    teacher, whole = scored(name)
    assert whole.shape == (4, 4) and whole.dtype == np.float32 and np.isfinite(whole).all()
    part = teacher.score([rows[3], rows[0]], [ANSWERS[2], ANSWERS[0]])
    np.testing.assert_allclose(part, whole[np.ix_([3, 0], [2, 0])], rtol=0, atol=TOLERANCE)


def test_it_sees_the_image_the_question_and_the_answer(scored, name):
    _, scores = scored(name)
    for difference in (scores[1] - scores[0], scores[2] - scores[0], np.ptp(scores, axis=1)):
        assert np.abs(difference).max() > 2 * TOLERANCE


def test_its_scores_are_banked_so_that_only_new_cells_cost(scored, named, rows, name):
    def new_cells(rows):
        spec = find_teacher(named(name))
        return cache_scores(TeacherPass(spec, rows, ANSWERS), Path("s.zarr"), Bank()).scored

    assert [new_cells(some) for some in (rows[:1], rows, rows[::-1])] == [4, 12, 0]
    quantity = find_teacher(named(name)).quantity
    stored = Store("s.zarr").read([row.key for row in rows], ANSWERS, quantity)
    np.testing.assert_allclose(stored, scored(name)[1], rtol=0, atol=TOLERANCE)
