"""Mistakes in a teacher of the user's own that would cache wrong scores, or harm its model."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch

from logitbank.pipeline.api import LogitbankError, cache_llm, read_task
from logitbank.pipeline.scoring.teacher_choice import find_teacher

ANSWERS = ["yes", "no", "left"]


@pytest.fixture
def rows(task):
    return read_task(task).split("train")


def lengths(images, questions, answers):
    return torch.tensor([[float(len(q) % len(a) + len(a)) for a in answers] for q in questions])


def normalised(norm, images, questions, answers):
    colours = torch.tensor(np.array([np.mean(image, (0, 1)) for image in images])).float()
    return norm(colours)[:, :1] * lengths(images, questions, answers)


@pytest.mark.parametrize(
    ("teacher", "cause"),
    [
        (lambda *call: lengths(*call).softmax(1), "no softmax"),
        (lambda *call: lengths(*call).log_softmax(1), "no softmax"),
        (lambda images, questions, _: lengths(images, questions, ANSWERS), "attribute `answers`"),
        (functools.partial(normalised, torch.nn.BatchNorm1d(3)), "beside other rows"),
    ],
)
def test_a_score_that_depends_on_the_rest_of_its_call_is_refused(rows, teacher, cause):
    with pytest.raises(LogitbankError, match=cause):
        cache_llm(rows, ANSWERS, teacher, "s.zarr")


def test_a_model_that_was_left_in_training_mode_keeps_its_statistics(rows):
    norm = torch.nn.BatchNorm1d(3)
    with pytest.raises(LogitbankError, match="eval"):
        cache_llm(rows, ANSWERS, lambda *call: normalised(norm, *call), "s.zarr")
    assert norm.running_mean.tolist() == [0, 0, 0] and norm.num_batches_tracked == 0
    cache_llm(rows, ANSWERS, functools.partial(normalised, norm.eval()), "s.zarr")


@pytest.mark.parametrize("decorator", ["cache", "lru_cache(maxsize=1)"])
def test_weights_that_a_cached_function_loads_are_in_the_fingerprint(decorator):
    Path("weights").mkdir()
    Path("own.py").write_text(
        "import functools, pathlib, numpy as np\n"
        f"@functools.{decorator}\n"
        "def model(): return np.load(pathlib.Path('weights') / 'scale.npy')\n"
        "def load(): return lambda i, q, a: model() * np.ones((len(i), len(a)))\n"
    )
    recipes = []
    for scale in (1.0, 2.0, 1.0):
        np.save("weights/scale.npy", scale)
        recipes.append(find_teacher("own.py").recipe)
    assert recipes[0] == recipes[2] != recipes[1]


class Lengths(torch.nn.Module):
    forward = staticmethod(lengths)


def test_only_a_list_names_a_fixed_heads_answers(rows):
    teacher = Lengths()
    teacher.answers = {"no": 1, "yes": 0}
    with pytest.raises(LogitbankError, match="Make it a list"):
        cache_llm(rows, ANSWERS, teacher, "s.zarr")
    teacher.answers = torch.nn.Embedding(3, 2)
    assert cache_llm(rows, ANSWERS, teacher, "s.zarr").labels == ANSWERS
