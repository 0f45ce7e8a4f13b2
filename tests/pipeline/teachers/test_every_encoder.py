"""What every image encoder must do, whichever library it is from. See also `make extras`."""

import functools
import json
import shutil
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import tiny_backbones
import torch
import transformers as hf
from PIL import Image
from projects import SMALL_HEADS, run
from simulated_gpu import simulated_gpu
from tiny_backbones import noise

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.api import Model, Trainer, cache_llm, read_task
from logitbank.pipeline.bench.models import TINY
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.teachers.encoders import EncoderSpec
from logitbank.pipeline.teachers.own_encoder import find_encoder

every_encoder = pytest.mark.parametrize("name", tiny_backbones.NAMES)
one_of_each_library = pytest.mark.parametrize("name", ["swin", "timm-resnet", "biomedclip", "own"])
SMALL = {"student": {"width": 8, "heads": 2}, "train": {"epochs": 1}}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda name: tiny_backbones.save(name, tmp_path_factory.mktemp(name)))


@every_encoder
def test_it_agrees_with_its_own_processor_and_forward_pass_at_its_own_size(saved, name):
    model, size, forward = saved(name)
    encoder, images = find_encoder(model, 1).load(), [noise(0), noise(1, (50, 70))]
    with torch.no_grad():
        resized = [image.resize(size[::-1], Image.Resampling.BILINEAR) for image in images]
        expected = torch.stack(list(map(forward, resized)))
        grids = encoder.network(encoder.resizer.pixels(images)).cpu()
    assert (expected[0] - expected[1]).abs().mean() > 0.01
    torch.testing.assert_close(grids.permute(0, 2, 3, 1), expected, atol=2e-4, rtol=1e-4)
    means = encoder.encode(images)[:, 0].cpu()
    torch.testing.assert_close(means, expected.mean((1, 2)), atol=2e-4, rtol=1e-4)


@every_encoder
def test_another_size_has_its_own_key_and_a_worker_gives_the_same(saved, name):
    model = saved(name)[0]
    spec = find_encoder(model, 2, size=448)
    assert spec.fingerprint != find_encoder(model, 2).fingerprint
    if name == "vitpose":
        with pytest.raises(LogitbankError, match="at 448 × 448 pixels, failed"):
            spec.load().encode([noise(0)])
        return
    encoder, sent = spec.load(), cloudpickle.loads(cloudpickle.dumps(spec))
    together, alone = encoder.encode([noise(0), noise(1)]), sent.load().encode([noise(1)])
    assert encoder.resizer.pixels([noise(0)]).shape == (1, 3, 448, 448) and together.shape[:2] == (
        2,
        4,
    )
    torch.testing.assert_close(together[1:], alone, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")
@pytest.mark.parametrize("name", ["swin", "mae", "pixio", "timm-vit", "open-clip-vit", "own"])
def test_a_gpu_gives_the_cpus_features(saved, name):
    model = saved(name)[0]
    expected = find_encoder(model, 2).load().encode([noise(0)])
    with simulated_gpu() as gpu:
        found = find_encoder(model, 2).load().encode([noise(0)]).cpu()
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)
    assert gpu.operations > 3


@one_of_each_library
def test_its_student_answers_when_it_has_been_moved(saved, name, task):
    model, code = saved(name)[0], ["--code", tiny_backbones.EXAMPLE] if name == "own" else []
    trained = Trainer("ft", features={"encoder": model, "grid": 2}, **SMALL).train_step(task, "a")
    row = read_task(task).rows[0]
    expected = trained.ask(row.path, row.question)
    moved = Model(shutil.move("a", "b"), code[1:])
    assert moved.ask(row.path, row.question) == expected
    line = moved.predict([row], bank="other").iloc[0]
    assert {answer: line[f"p({answer})"] for answer in expected} == pytest.approx(
        expected, abs=1e-5
    )
    assert run("ask", "b", row.path, row.question, *code) == run("verify", "b") == 0


@one_of_each_library
def test_heads_are_fitted_on_it(saved, name, task):
    model, read = saved(name)[0], read_task(task)
    store = cache_llm(read.rows, read.answers(), model, "s.zarr", fitted=SMALL_HEADS)
    assert store.teacher["states"] == [find_encoder(model, SMALL_HEADS["grid"]).fingerprint]
    np.testing.assert_allclose(np.exp(store.read(store.keys)).sum(1), 1, atol=1e-3)


def test_only_a_size_that_was_wrong_has_a_new_key(saved, model_folder):
    def recipe(model, size=None):
        return EncoderSpec.find(str(model), 2, size=size).recipe

    assert "size" not in recipe(saved("dinov2")[0]) | recipe(model_folder("resnet"))
    for name, side in {"rad-dino": 518, "vit-384": 384}.items():
        model = saved(name)[0]
        assert recipe(model) == recipe(model, side) == recipe(model, 224) | {"size": side}
        assert "size" not in recipe(model, 224)


def test_a_student_from_before_keeps_its_224_pixels(saved, task, caplog):
    given = {"encoder": saved("rad-dino")[0], "grid": 2}
    first = Trainer("ft", features=given | {"size": 224}, **SMALL).train_step(task, "a")
    before = Checkpoint("a").about["features"]
    assert "size" not in before["encoder"]
    assert Model("a")._encoder.resizer.pixels([noise(0)]).shape[2:] == (224, 224)
    Trainer("ft", features=given, **SMALL).train_step(task, "b", after=first)
    assert Checkpoint("b").about["features"] == before and "trained for 518" in caplog.text


@pytest.mark.parametrize(
    ("kind", "settings", "said"),
    [
        ("bert", TINY | {"vocab_size": 8}, "is a bert model"),
        # Its last tokens are not patches, but stand for objects.
        ("yolos", TINY | {"image_size": [64, 64]}, "117 tokens for 64 × 64 pixels form no grid"),
    ],
)
def test_a_model_that_gives_no_grid_is_refused(kind, settings, said):
    hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **settings)).save_pretrained("model")
    tiny_backbones.plain(64)().save_pretrained("model")
    with pytest.raises(LogitbankError, match=said):
        find_encoder("model", 2).load().encode([noise(0)])


@pytest.mark.parametrize(
    ("processor", "size"),
    [
        ({"size": 384}, 384),
        ({"size": 256, "crop_size": 224, "do_center_crop": True}, None),
        ({"size": 384, "crop_size": 224, "do_center_crop": False}, 384),
        ({"size": {"shortest_edge": 392}}, 384),
        ({"do_normalize": True}, None),
    ],
)
def test_the_size_is_read_from_older_processors_too(saved, processor, size):
    shutil.copytree(saved("vit-384")[0], "model")
    Path("model/preprocessor_config.json").write_text(json.dumps(processor))
    assert EncoderSpec.find("model").recipe.get("size") == size


@pytest.mark.parametrize(
    ("name", "more"), [("beit", {}), ("dinov3", {"rescale_factor": 1 / 127.5})]
)
def test_a_processor_that_cannot_load_is_not_guessed_at(saved, monkeypatch, name, more):
    def lacking(_):
        raise LogitbankError("It needs torchvision.")

    monkeypatch.setattr("logitbank.pipeline.teachers.backbones.load_processor", lacking)
    file = Path(shutil.copytree(saved(name)[0], "model"), "preprocessor_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | more))
    with pytest.raises(LogitbankError, match="needs torchvision"):
        find_encoder("model", 2).load()
