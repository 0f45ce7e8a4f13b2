"""Every VLM and precision on a GPU: the real one if there is one, and else the simulated one.

`make gpu` runs this file alone, on a host without Zarr or DVC, so it has its own fixtures.
"""

import functools
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import tiny_models
import torch
from helpers import alternating_rows
from simulated_gpu import simulated_gpu

from logitbank.pipeline.data.conversations import asking
from logitbank.pipeline.teachers.row_scorers import PlainScorer
from logitbank.pipeline.teachers.vlm import TOLERANCES, VlmSpec
from logitbank.pipeline.vlm import images
from logitbank.pipeline.vlm.model import LoadedVlm
from logitbank.pipeline.vlm.replies import PlainGenerator, TrieGenerator

ANSWERS = ["left", "left-top", "no"]
VLMS = [name for name in tiny_models.BUILDERS if name not in ("resnet", "dinov2")]
a_gpu = nullcontext if torch.cuda.is_available() else simulated_gpu


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return alternating_rows(tmp_path_factory.mktemp("task"), ["Where?", "Is the hook there?"])


@pytest.fixture(scope="module")
def known(tmp_path_factory, rows):
    """A model's spec, the model on the CPU, and the plain scorer's scores there."""

    @functools.cache
    def of(name):
        tiny_models.save(name, folder := tmp_path_factory.mktemp("model"))
        spec = VlmSpec.find(str(folder))
        on_cpu = LoadedVlm.on_cpu(folder, spec.prompt)
        return spec, on_cpu, PlainScorer(on_cpu).score(rows, ANSWERS)

    return of


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", tiny_models.cases(VLMS))
def test_its_scores_are_the_plain_scorers_on_the_cpu(known, rows, name, precision):
    spec, _, expected = known(name)
    with a_gpu():
        teacher = replace(spec, precision=precision).load()
        assert teacher.vlm.model.device.type == "cuda"
        difference = np.abs(teacher.score(rows, ANSWERS) - expected)
    assert (
        difference.max() < 2e-3
        if precision == "float32"
        else difference.mean() < TOLERANCES[precision]
    )


@pytest.mark.parametrize("name", ["idefics3", "llava", "qwen2-vl", "qwen2.5-vl", "qwen3-vl"])
def test_the_tower_takes_images_together_and_the_replies_are_the_same(known, rows, name):
    spec, on_cpu, _ = known(name)
    asked = [asking(row, spec.prompt) for row in rows]
    encoding = mock.patch.object(images, "encode_images", wraps=images.encode_images)
    with a_gpu(), encoding as tower:
        vlm = spec.loaded()
        replies = TrieGenerator(vlm, images.ImageEncoder(vlm)).reply(asked, 3)
    assert [len(call.args[1]) for call in tower.call_args_list] == [2]
    assert replies == PlainGenerator(on_cpu).reply(asked, 3)
