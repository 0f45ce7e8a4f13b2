"""Teachers' logits that are too many to hold give the very same student."""

import shutil

import numpy as np
import pytest
from helpers import contents
from projects import run_of, run_stages, set_params

from logitbank.cache import values
from logitbank.cache.matrix import Streamed
from logitbank.pipeline.training import losses


@pytest.mark.parametrize(
    "changes",
    [
        {
            "methods": ["uniform-llm", "lmt-recall"],
            "options": {"lmt-recall": {"features": 16, "min_images": 1, "rehearsal": 0.3}},
        },
        {
            "teacher": {"top": 4},
            "distill": {"transform": "centred", "candidates": "question", "calibrate": True},
        },
    ],
)
def test_streamed_logits_train_the_same_bytes_under_the_same_key(project, monkeypatch, changes):
    set_params(**changes)
    run_stages()
    held, expected = (
        run_of("lmt++" if "teacher" in changes else "uniform-llm"),
        contents(project.work),
    )
    shutil.rmtree(".logitbank/runs")
    for models in project.work.glob("*/models"):
        shutil.rmtree(models)
    monkeypatch.setattr(values, "BLOCK_CELLS", 20)
    monkeypatch.setattr(losses, "HELD_BYTES", 0)
    run_stages()
    assert contents(project.work) == expected
    for (_, streamed), (_, own) in zip(
        run_of(held.method.name).teachers, held.teachers, strict=True
    ):
        assert isinstance(streamed.logits, Streamed)
        rows = streamed.logits.open()
        assert not list(project.work.rglob("*.partial"))
        np.testing.assert_array_equal(rows[np.arange(len(own.logits))], own.logits)
