"""Gemma 3 on the trie, other decoder-only models on a copied cache, and `VlmSpec.check`."""

import json
import shutil

import numpy as np
import pytest
import transformers
from PIL import Image
from transformers.models.smolvlm import processing_smolvlm

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.conversations import asking
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.runtime.pretrained import without_video
from logitbank.pipeline.teachers import row_scorers
from logitbank.pipeline.teachers.row_scorers import (
    CopiedCacheScorer,
    PlainScorer,
    copied_cache_or_plain,
)
from logitbank.pipeline.teachers.trie_scorers import DecoderScorer
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.vlm.images import ImageEncoder
from logitbank.pipeline.vlm.replies import PlainGenerator, TrieGenerator

TOLERANCE = 2e-3
ANSWERS = ["left", "left-top", "left-top corner", "no", "Tissue_Manipulation"]


@pytest.fixture
def rows(task):
    return read_task(task).rows[:3]


@pytest.fixture
def find(model_folder):
    return lambda name: VlmSpec.find(str(model_folder(name)))


@pytest.fixture
def model(model_folder, tmp_path):
    return shutil.copytree(model_folder("llava"), tmp_path / "model")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def assert_agree(scorer, oracle, rows, answers=ANSWERS):
    expected = oracle.score(rows, answers)
    np.testing.assert_allclose(scorer.score(rows, answers), expected, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("name", ["smolvlm2", "llava-onevision", "internvl"])
def test_a_saved_video_processor_is_passed_over(model_folder, tmp_path, rows, name):
    folder = shutil.copytree(model_folder(name), tmp_path / name)
    video = {"video_processor_type": "InternVLVideoProcessor"}
    edit(folder / "processor_config.json", video_processor=video)
    (folder / "video_preprocessor_config.json").write_text(json.dumps(video))
    VlmSpec.find(str(folder)).check([rows[0]], ANSWERS)


@pytest.mark.parametrize("window", [72, 100, 4096])
def test_gemmas_window_may_end_in_the_image_or_before_it(model_folder, tmp_path, rows, window):
    folder = shutil.copytree(model_folder("gemma3"), tmp_path / "gemma")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit(folder / "config.json", text_config=text | {"sliding_window": window})
    spec = VlmSpec.find(str(folder))
    plain = PlainScorer(spec.stock())
    assert_agree(DecoderScorer(spec.loaded(), node_budget=4), plain, rows)
    assert_agree(CopiedCacheScorer(spec.stock()), plain, rows[:1])


def test_gemma_replies_in_the_trie_as_it_does_alone(find, rows):
    vlm, talks = find("gemma3").loaded(), [asking(row, "{question}") for row in rows]
    expected = PlainGenerator(find("gemma3").stock()).reply(talks, 4)
    assert TrieGenerator(vlm, ImageEncoder(vlm)).reply(talks, 4) == expected


@pytest.mark.network
def test_real_smolvlm2_gets_the_inputs_that_its_own_processor_gives(monkeypatch):
    spec = VlmSpec.find("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    ours, image = spec.tokenization(), Image.radial_gradient("L").convert("RGB")
    monkeypatch.setattr(processing_smolvlm, "num2words", str)
    own = without_video(transformers.SmolVLMProcessor).from_pretrained(
        spec.files.fetch(weights=False), backend="pil", video_processor=None
    )
    asked = {"images": [[image]], "text": [ours.prompt_text("Where?")], "do_image_splitting": False}
    expected, found = (p(**asked, return_tensors="np") for p in (own, ours.processor))
    assert spec.scorer == "decoder"
    np.testing.assert_equal(dict(found), dict(expected))


def test_the_image_runs_once_a_row_however_little_room_there_is(find, rows, monkeypatch):
    monkeypatch.setattr(row_scorers, "fits", lambda *_: False)
    teacher, seen = find("internvl").load(), []
    tower = teacher.vlm.model.model.vision_tower
    with tower.register_forward_hook(lambda *_: seen.append(1)):
        teacher.score(rows, ANSWERS)
    assert len(seen) == len(rows)
    assert_agree(teacher, PlainScorer(teacher.vlm), rows[:1], [*ANSWERS, ""])


def test_logits_that_are_capped_after_the_head_stay_capped(find, rows):
    def cap(_, __, output):
        output.logits = output.logits.tanh()

    vlm = find("internvl").loaded()
    vlm.model.register_forward_hook(cap)
    assert_agree(CopiedCacheScorer(vlm), PlainScorer(vlm), rows[:1])


@pytest.mark.parametrize("fault", [lambda logits: logits.mul_(2), lambda logits: logits[9, 9, 9]])
def test_a_model_that_mishandles_its_cache_gets_the_plain_scorer(find, fault):
    def mishandle(_, __, given, output):
        if given.get("use_cache") and "pixel_values" in given:
            fault(output.logits)

    vlm = find("internvl").loaded()
    vlm.model.register_forward_hook(mishandle, with_kwargs=True)
    assert type(copied_cache_or_plain(vlm, "it", TOLERANCE)) is PlainScorer


def test_the_check_needs_no_weights(model, rows):
    spec = VlmSpec.find(str(model))
    (model / "model.safetensors").unlink()
    spec.check([rows[0]], ANSWERS)


@pytest.mark.parametrize(
    ("file", "changes", "reason"),
    [
        ("config.json", {"model_type": "llava9"}, "has no model of the type 'llava9'. Upgrade"),
        ("config.json", {"model_type": "own", "auto_map": {}}, "needs code of its own"),
        ("config.json", {"architectures": ["LlavaModel"]}, "LlavaModel, which cannot write"),
        ("config.json", {"vision_config": {"model_type": "timm_wrapper"}}, "timm"),
        (
            "config.json",
            {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
            "bitsandbytes",
        ),
        ("config.json", {"image_token_index": 7}, "puts no image token"),
        ("processor_config.json", {"patch_size": None}, "processor cannot read the prompt"),
        ("tokenizer.json", {"model": None}, "transformers cannot load"),
    ],
)
def test_the_check_gives_the_true_reason(model, rows, file, changes, reason):
    edit(model / file, **changes)
    with pytest.raises(LogitbankError, match=reason):
        VlmSpec.find(str(model)).check([rows[0]], ANSWERS)


def test_the_check_refuses_an_answer_with_no_tokens(find, rows):
    with pytest.raises(LogitbankError, match="The answer ' ' has no tokens"):
        find("gemma3").check([rows[0]], ["yes", " "])
