"""A second prompt or adapter starts from the vision tower's banked output."""

from pathlib import Path

import numpy as np
import pytest
from helpers import alternating_rows

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.images.stills import load_image
from logitbank.pipeline.scoring.fill import fill
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.tower import BUDGET_VARIABLE, BankedEmbeddings
from logitbank.pipeline.teachers.vlm import VlmSpec

ANSWERS = ["no", "left-top"]


@pytest.fixture
def rows():
    return alternating_rows(Path("task").resolve(), ["Where?", "Why?"])


@pytest.fixture
def opened(monkeypatch):
    images = []

    def noting(row):
        images.extend([row.image] if row.image.endswith(".png") else [])
        return load_image(row)

    monkeypatch.setattr("logitbank.pipeline.data.images.prefetcher.load_image", noting)
    return images


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["idefics3", "instructblip"])
def test_a_second_prompt_opens_no_image_and_has_the_same_scores(
    model_folder, rows, bank, opened, name, precision
):
    prompts = "{question}", "Say: {question}"
    first, second = (VlmSpec.find(str(model_folder(name)), own, precision) for own in prompts)
    fill(TeacherPass(first, rows, ANSWERS), bank)
    found = fill(TeacherPass(second, rows, ANSWERS), bank)[0].read()
    assert sorted(opened) == ["0.png", "1.png"]
    np.testing.assert_allclose(
        found, second.load().score(rows, ANSWERS), atol=second.tolerance / 10
    )


def test_the_bank_keeps_no_more_than_the_budget(model_folder, rows, bank, monkeypatch):
    def kept(gigabytes):
        monkeypatch.setenv(BUDGET_VARIABLE, str(gigabytes))
        spec = VlmSpec.find(str(model_folder("idefics3")), f"{gigabytes} {{question}}")
        fill(TeacherPass(spec, rows, ANSWERS), bank)
        return len(BankedEmbeddings(spec, bank).keys() & {row.image_key for row in rows}), spec

    count, spec = kept(0)
    (probe,) = bank.partition(spec.vision_fingerprint).shards()
    an_image = 4 * np.prod(probe.shape)
    assert (count, kept((probe.path.stat().st_size + 1.5 * an_image) / 1e9)[0]) == (0, 1)
    with pytest.raises(LogitbankError, match="number of gigabytes"):
        kept("5 GB")
