"""A VLM's states against transformers' own, and their way through the bank."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import alternating_rows
from PIL import Image

from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import QUESTION_LABELS, Features
from logitbank.cache.keys import digest
from logitbank.pipeline.data.images.stills import load_image
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.scoring.fill import fill
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.scoring.publish import cache_features
from logitbank.pipeline.teachers.state_readers import pooled
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.teachers.vlm_states import (
    FIXED_TEXT,
    ImageStatesSpec,
    PromptStateSpec,
    TowerStatesSpec,
)
from logitbank.pipeline.vlm.images import ImageEmbeddings
from logitbank.stages.project.stage import Usage


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """Two frames of different shapes, as Qwen-VL keeps an image's."""
    folder = tmp_path_factory.mktemp("task")
    alternating_rows(folder, ["Where?", "Where is the grasper today?"])
    Image.open(folder / "1.png").resize((160, 64)).save(folder / "1.png")
    return read_task(folder).rows


@pytest.fixture
def find(model_folder):
    return lambda name, **settings: VlmSpec.find(str(model_folder(name)), **settings)


@torch.inference_mode()
def from_transformers(vlm, row):
    """The first and last hidden states at the image, and the one that predicts the answer."""
    model, inputs = vlm.model, vlm.inputs(load_image(row), row.question)
    is_image = inputs["input_ids"][0] == model.config.image_token_id
    if vlm.tokenization.has_encoder:
        start = inputs["input_ids"].new_tensor([[model.config.text_config.decoder_start_token_id]])
        output = model(**inputs, decoder_input_ids=start, output_hidden_states=True)
        t5 = output.language_model_outputs
        layers, last = t5.encoder_hidden_states, t5.decoder_hidden_states[-1]
    else:
        layers = model(**inputs, output_hidden_states=True).hidden_states
        last = layers[-1]
    return layers[0][0, is_image], layers[-1][0, is_image], last[0, -1]


@pytest.mark.parametrize("name", ["idefics3", "llava", "gemma3", "qwen3-vl", "instructblip-tied"])
def test_the_states_are_transformers_own_whatever_the_batch(find, rows, name):
    stock, reader = find(name).stock(), PromptStateSpec(find(name))._reader()
    expected = zip(*(from_transformers(stock, row) for row in rows), strict=True)
    reads = reader.given_to_language_model, reader.at_image, reader.after_prompt
    for read, wanted in zip(reads, expected, strict=True):
        for reader.scorer.node_budget in (4096, 1):
            with torch.inference_mode():
                found = [states.flatten() for states in read(rows, reader.scorer.encoder.of(rows))]
            torch.testing.assert_close(found, [w.flatten() for w in wanted], rtol=0, atol=1e-3)


def test_pooling_by_hand():
    wide, queries = torch.arange(8.0).view(2, 4, 1), torch.arange(8.0).view(8, 1)
    assert pooled(wide, 2)[:, 0].tolist() == [0.5, 2.5, 4.5, 6.5]
    assert pooled(wide.view(4, 2, 1), 2)[:, 0].tolist() == [1, 2, 5, 6]
    assert pooled(queries, 2)[:, 0].tolist() == [0.5, 2.5, 4.5, 6.5]
    assert torch.equal(pooled(queries, 3), queries)


def test_an_images_states_depend_on_no_question_or_prompt(find, rows):
    """InstructBLIP's do depend on the text that it is given."""
    vlm, stock = find("instructblip"), find("instructblip", prompt="{question}").stock()
    tower, image, _ = from_transformers(stock, replace(rows[0], question=FIXED_TEXT))
    for kind, expected in ((TowerStatesSpec, tower), (ImageStatesSpec, image)):
        for cell in kind(vlm, 8).load().score(rows[0::2], []):
            np.testing.assert_allclose(cell[0], expected.cpu(), rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["qwen2-vl", "instructblip"])
def test_the_tower_runs_once_an_image_for_all_passes(find, rows, bank, monkeypatch, name):
    vlm, opened = find(name), []
    loaded, pixels = vlm.loaded(), "logitbank.pipeline.data.images.prefetcher.load_image"
    monkeypatch.setattr(VlmSpec, "loaded", lambda _: loaded)
    tower, image, prompt = TowerStatesSpec(vlm, 2), ImageStatesSpec(vlm, 2), PromptStateSpec(vlm)
    unbanked = [spec.load().score(rows, ["no"]) for spec in (tower, image, prompt, vlm)]
    monkeypatch.setattr(pixels, lambda row: opened.append(row.image) or load_image(row))

    banked = []
    for spec in (tower, image):
        assert cache_features(spec, rows, Path(spec.kind), bank).scored == 2
        banked.append(Features(spec.kind).read([row.image_key for row in rows])[:, None])
    for wanted in (TeacherPass(prompt, rows, QUESTION_LABELS), TeacherPass(vlm, rows, ["no"])):
        banked.append(fill(wanted, bank)[0].read())
    assert sorted(file for file in opened if file.endswith(".png")) == ["0.png", "1.png"]
    for found, expected in zip(banked, unbanked, strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3)
    usage = Usage(bank)
    usage.add_teacher(prompt)
    assert {digest(prompt.recipe), vlm.vision_fingerprint} <= usage.teachers


def test_a_tower_that_has_moved_adds_nothing_to_the_bank(find, rows, bank, monkeypatch):
    spec, values = TowerStatesSpec(find("idefics3"), 2), ImageEmbeddings.values.fget
    fill(TeacherPass(find("idefics3"), rows[:1], ["no"]), bank)
    monkeypatch.setattr(ImageEmbeddings, "values", property(lambda own: values(own) + 1))
    with pytest.raises(LogitbankError, match=r"\(vision tower\) no longer gives the values"):
        fill(TeacherPass.of_images(spec, rows), bank)
    assert not bank.partition(digest(spec.recipe)).shards()


def test_a_recipe_has_what_decides_the_states_and_no_more(find):
    def recipes(vlm, grid=2):
        specs = TowerStatesSpec(vlm, grid), ImageStatesSpec(vlm, grid), PromptStateSpec(vlm)
        return np.array([digest(spec.recipe) for spec in specs])

    vlm, adapter = (
        find("idefics3"),
        SimpleNamespace(tuned=True, recipe="tuned", processor_digests={}, other_settings={}),
    )
    usual = recipes(vlm)
    assert len(set(usual)) == 3
    assert (recipes(vlm, 3) != usual).tolist() == [True, True, False]
    assert (recipes(replace(vlm, prompt="{question}")) != usual).tolist() == [False, False, True]
    assert (recipes(replace(vlm, adapter=adapter)) != usual).tolist() == [False, True, True]
    assert (recipes(replace(vlm, peft=adapter)) != usual).all()
    assert (recipes(replace(vlm, precision="int8")) != usual).all()


def test_a_vlm_without_a_fast_scorer_is_refused(find):
    with pytest.raises(LogitbankError, match="states of llava-mistral cannot be read"):
        ImageStatesSpec(find("llava-mistral"), 2)
