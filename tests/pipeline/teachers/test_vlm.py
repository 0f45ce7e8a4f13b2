"""Each VLM's scorer against the plain one."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import tiny_models
import torch
import transformers
from helpers import alternating_rows, needs_bfloat16
from PIL import Image

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.bench.baselines import LavisScorer
from logitbank.pipeline.defaults import SMOLVLM
from logitbank.pipeline.runtime.kernels import OneDnnLinear, PackedLinear
from logitbank.pipeline.teachers.row_scorers import CopiedCacheScorer, PlainScorer
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.vlm.model import LoadedVlm

TOLERANCE = 2e-3
QUESTIONS = ["Where?", "Where is it?", "What is the state of the monopolar curved scissors today?"]
ANSWERS = ["left", "left-top", "left-top corner", "no", "Tissue_Manipulation", "2", "l"]
DECODERS = ["idefics3", "smolvlm2", "gemma3", "llava", "qwen2-vl", "qwen2.5-vl", "qwen3-vl"]
FAST = [*DECODERS, "instructblip", "instructblip-tied", "instructblip-flan", "blip-vqa"]
GENERAL = [
    *("llava-mistral", "llava-next", "llava-onevision", "internvl", "paligemma"),
    *("instructblip-llama", "instructblip-vicuna"),
]
PLAIN = ["git"]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return alternating_rows(tmp_path_factory.mktemp("task"), QUESTIONS)


@pytest.fixture(scope="module")
def load(model_folder):
    return functools.cache(lambda name: VlmSpec.find(str(model_folder(name))).load())


def oracle(scorer):
    """The plain scorer on the same weights, with PyTorch's own matrix products."""
    stock = type(scorer.vlm.model).from_pretrained(
        scorer.vlm.model.name_or_path, dtype=torch.float32
    )
    assert not any(isinstance(layer, OneDnnLinear | PackedLinear) for layer in stock.modules())
    return PlainScorer(LoadedVlm(stock.to(scorer.vlm.model.device), scorer.vlm.tokenization))


@pytest.mark.parametrize("name", tiny_models.cases(FAST + GENERAL + PLAIN))
def test_it_goes_to_the_right_scorer(load, name):
    assert isinstance(load(name), PlainScorer) == (name in PLAIN)
    assert isinstance(load(name), CopiedCacheScorer) == (name in GENERAL)


@pytest.mark.parametrize("name", GENERAL)
def test_general_agrees_with_plain(load, rows, name):
    expected = oracle(load(name)).score(rows[:3], ANSWERS)
    np.testing.assert_allclose(
        load(name).score(rows[:3], ANSWERS), expected, rtol=0, atol=TOLERANCE
    )


@pytest.mark.parametrize("name", tiny_models.cases(FAST))
def test_fast_agrees_with_plain_whatever_the_batch(load, rows, name):
    fast = load(name)
    expected = oracle(fast).score(rows, ANSWERS)
    for scores in (
        fast.score(rows, ANSWERS),
        np.concatenate([fast.score([row], ANSWERS) for row in rows]),
        type(fast)(fast.vlm, node_budget=4).score(rows, ANSWERS),
    ):
        np.testing.assert_allclose(scores, expected, rtol=0, atol=TOLERANCE)


@pytest.mark.network
def test_real_flan_t5_keeps_its_own_head(load):
    saved = load("instructblip-flan").vlm.model.language_model
    real = transformers.AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
    assert torch.equal(saved.lm_head.weight.cpu(), real.lm_head.weight)
    assert not torch.equal(saved.lm_head.weight, saved.shared.weight)


@pytest.mark.network
@pytest.mark.slow
def test_real_smolvlm_agrees_with_plain_and_with_transformers_own_loss(rows):
    fast = VlmSpec.find(SMOLVLM).load()
    scores = fast.score(rows[0:5:4], ANSWERS[:2])
    np.testing.assert_allclose(
        scores, oracle(fast).score(rows[0:5:4], ANSWERS[:2]), rtol=0, atol=TOLERANCE
    )

    # Written out, so that it shares no tokenizing with the scorers.
    model, processor = fast.vlm.model, fast.vlm.processor
    asked = "<|im_start|>User:<image>Question: Where? Short answer:<end_of_utterance>\nAssistant:"
    text = asked + " left-top<end_of_utterance>"
    inputs = processor(text=[text], images=[[Image.open(rows[0].path)]], return_tensors="pt")
    labels = inputs.input_ids.clone()
    assert processor.tokenizer.convert_ids_to_tokens(labels[0, -5:-1]) == [":", "Ġleft", "-", "top"]
    labels[:, :-4] = -100
    mean = model(**inputs.to(model.device), labels=labels.to(model.device)).loss.item()
    assert scores[0, 1] == pytest.approx(4 * mean, abs=TOLERANCE)


@pytest.mark.network
def test_t5_loss_is_summed_over_the_answer_and_its_end_token(load, rows):
    fast = load("instructblip-flan")
    model, processor = fast.vlm.model, fast.vlm.processor
    text = "Question: Where? Short answer:"
    inputs = processor(images=Image.open(rows[0].path), text=text, return_tensors="pt")
    labels = processor.tokenizer("left-top", return_tensors="pt").input_ids.to(model.device)
    assert labels[0, -1] == 1
    expected = model(**inputs.to(model.device), labels=labels).loss.item() * labels.shape[1]
    assert fast.score(rows[:1], ["left-top"])[0, 0] == pytest.approx(expected, abs=TOLERANCE)


def test_the_benchmarks_baseline_gives_the_same_scores(load, rows):
    fast = load("instructblip")
    baseline = LavisScorer(fast.vlm, rows_at_once=4, pairs_at_once=5).score(rows, ANSWERS)
    np.testing.assert_allclose(baseline, fast.score(rows, ANSWERS), rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("name", ["idefics3", "qwen2-vl"])
def test_the_copied_cache_gives_the_same_scores(load, rows, name):
    baseline = CopiedCacheScorer(load(name).vlm, answers_at_once=3).score(rows, ANSWERS)
    np.testing.assert_allclose(baseline, load(name).score(rows, ANSWERS), rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("name", tiny_models.cases(["idefics3", "instructblip", "blip-vqa"]))
def test_the_vision_tower_runs_once_a_frame(load, rows, name):
    seen, model = [], load(name).vlm.model
    tower = getattr(model, "model", model).vision_model
    with tower.register_forward_hook(lambda _, __, output: seen.append(len(output[0]))):
        load(name).score(rows, ANSWERS)
    assert sum(seen) == 2


@pytest.mark.parametrize(
    "precision", ["bfloat16", "int8", pytest.param("mixed", marks=needs_bfloat16)]
)
@pytest.mark.parametrize(
    "name", tiny_models.cases(["idefics3", "qwen3-vl", "instructblip", "blip-vqa"])
)
def test_a_rough_precision_is_near_and_has_its_own_recipe(
    load, model_folder, rows, name, precision
):
    spec = VlmSpec.find(str(model_folder(name)), precision=precision)
    rough, exact = spec.load().score(rows, ANSWERS), load(name).score(rows, ANSWERS)
    assert not np.array_equal(rough, exact)
    np.testing.assert_allclose(rough, exact, rtol=0.1)
    assert spec.recipe != VlmSpec.find(str(model_folder(name))).recipe


@pytest.mark.network
def test_text_that_the_teacher_would_misread_is_refused(load, rows):
    with pytest.raises(LogitbankError, match="holds <image>"):
        load("idefics3").score([replace(rows[0], question="What is in <image>?")], ["no"])
    with pytest.raises(LogitbankError, match="no token for part of the answer '腎臓'"):
        load("instructblip-flan").score(rows[:1], ["腎臓"])
