"""CLIP and SigLIP towers, input sizes, and text encoders, against plain transformers."""

import functools
from pathlib import Path

import numpy as np
import pytest
import tiny_encoders
import torch
import transformers as hf
from PIL import Image
from projects import cells_scored, run

from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.teachers.encoders import EncoderSpec, TextEncoderSpec

QUESTIONS = ["Why?", "What is the grasper doing to the gallbladder now?"]
IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return functools.cache(lambda name: tiny_encoders.save(name, tmp_path_factory.mktemp(name)))


def assert_tower_agrees(spec, model, processor, side):
    resized = IMAGE.resize((side, side), Image.Resampling.BILINEAR)
    pixels = processor(resized, do_resize=False, do_center_crop=False, return_tensors="pt")
    with torch.no_grad():
        states = model.vision_model(**pixels, interpolate_pos_encoding=True).last_hidden_state
    found = spec.load().encode([IMAGE]).cpu()
    torch.testing.assert_close(found, states[:, -(spec.grid**2) :], atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", ["clip", "siglip"])
@pytest.mark.parametrize("size", [None, 48])
def test_a_tower_gives_the_patches_of_the_whole_model(tiny, name, size):
    folder, side = tiny(name), size or 32
    model, processor = hf.AutoModel.from_pretrained(folder), tiny_encoders.BUILDERS[name]()[1]
    assert_tower_agrees(EncoderSpec.find(folder, side // 8, size=size), model, processor, side)


def test_the_usual_size_is_in_no_key_and_another_is(model_folder):
    find = functools.partial(EncoderSpec.find, str(model_folder("dinov2")), 2)
    assert find(size=224).recipe == find().recipe and "size" not in find().recipe
    small = find(size=112)
    again = EncoderSpec.saved_with(Path(), small.description)
    assert again.recipe == small.recipe != find().recipe
    assert not torch.allclose(small.load().encode([IMAGE]), find().load().encode([IMAGE]))
    with pytest.raises(LogitbankError, match="such as 112"):
        find(size=100)


def plain_features(model, tokenizer, question):
    is_siglip = model.config.model_type == "siglip"
    length = model.config.text_config.max_position_embeddings if is_siglip else None
    padding = "max_length" if is_siglip else False
    ids = torch.tensor([tokenizer(question, padding=padding, max_length=length).input_ids])
    with torch.no_grad():
        if hasattr(model, "text_model"):
            return model.text_model(input_ids=ids).pooler_output[0]
        return model(input_ids=ids).last_hidden_state[0].mean(0)


def assert_text_agrees(name):
    spec = TextEncoderSpec.find(name)
    folder, encoder = spec.files.fetch(), spec.load()
    model = hf.AutoModel.from_pretrained(folder)
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(folder)
    expected = torch.stack([plain_features(model, tokenizer, text) for text in QUESTIONS])
    torch.testing.assert_close(encoder.encode(QUESTIONS).cpu(), expected, atol=2e-3, rtol=0)
    assert encoder.encode(["very " * 600]).isfinite().all()
    return model


@pytest.mark.parametrize("name", tiny_encoders.BUILDERS)
def test_a_question_in_a_batch_has_the_features_that_it_has_alone(tiny, name):
    assert_text_agrees(tiny(name))


@pytest.mark.slow
@pytest.mark.network
def test_the_real_siglip_towers():
    name = "google/siglip-base-patch16-224"
    processor = hf.SiglipImageProcessorPil.from_pretrained(name)
    assert_tower_agrees(EncoderSpec.find(name, 14), assert_text_agrees(name), processor, 224)


@pytest.mark.slow
@pytest.mark.network
def test_the_real_minilm():
    assert_text_agrees("sentence-transformers/all-MiniLM-L6-v2")


def test_a_model_that_reads_no_text_is_refused(model_folder):
    with pytest.raises(LogitbankError, match="is a resnet model"):
        TextEncoderSpec.find(str(model_folder("resnet")))


def test_questions_are_encoded_once_and_a_file_gives_them_to_another_bank(tiny, task, capsys):
    def scored(*more):
        encoders = "--encoder", tiny("siglip"), "--text-encoder", tiny("bert"), "--size", 48
        assert run("cache-features", task, "--out", "f.h5", *encoders, *more) == 0
        return cells_scored(capsys.readouterr().err)

    keys = {row.question_key for row in read_task(task).rows}
    assert scored() == 7 + len(keys)
    first = Path("f.h5").read_bytes()
    assert Features("f.h5").questions.keys() == keys and Features("f.h5").encoder["size"] == 48
    assert scored() == scored("--bank", "other") == 0 and Path("f.h5").read_bytes() == first
