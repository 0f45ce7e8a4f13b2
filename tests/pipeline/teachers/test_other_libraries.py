"""The models of timm and open_clip. Most of these tests need `make extras`."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny_backbones
import torch
import transformers as hf
from projects import cells_scored, run
from safetensors.torch import load_file, save_file
from simulated_gpu import simulated_gpu
from tiny_backbones import noise, require, save_open_clip
from tiny_models import edge_rows

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.api import cache_llm, load_image, read_task
from logitbank.pipeline.scoring.teacher_choice import find_teacher
from logitbank.pipeline.teachers.encoders import EncoderSpec

ANSWERS = ["yes", "no", "left top"]
FOLDER, CONFIG = Path("model"), Path("model/open_clip_config.json")


def edit(file, change):
    settings = json.loads(file.read_text())
    change(settings)
    file.write_text(json.dumps(settings))


@pytest.mark.network
def test_the_real_resnet_of_timm():
    timm, name = require("timm"), "timm/resnet18.a1_in1k"
    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    transform = timm.data.create_transform(
        **timm.data.resolve_model_data_config(model) | {"crop_pct": 1}
    )
    image = noise(0, (224, 224))
    with torch.no_grad():
        expected = model.forward_features(transform(image)[None]).flatten(2).mT
    found = EncoderSpec.find(name, 7).load().encode([image]).cpu()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_model_of_timm_that_transformers_saved():
    require("timm")
    model, *_ = tiny_backbones.save("timm-resnet", FOLDER)
    edit(FOLDER / "config.json", lambda config: config.pop("model_args"))
    hf.TimmWrapperModel.from_pretrained(model).save_pretrained("wrapped")
    first, second = (
        EncoderSpec.find(name).load().encode([noise(0)]) for name in (model, "wrapped")
    )
    assert first.equal(second)
    weights = load_file(file := "wrapped/model.safetensors")
    save_file({k: v.clone() for k, v in weights.items() if k != "bn1.bias"}, file)
    with pytest.raises(LogitbankError, match="Missing key"):
        EncoderSpec.find("wrapped").load()


@pytest.mark.parametrize("name", tiny_backbones.OPEN_CLIP)
def test_open_clip_teaches_with_its_own_logits(task, name):
    model, _ = save_open_clip(name, FOLDER.absolute())
    open_clip, rows, before = require("open_clip"), read_task(task).rows[::5], CONFIG.read_bytes()
    _, _, transform = open_clip.create_model_and_transforms(
        f"local-dir:{FOLDER}", image_resize_mode="squash"
    )
    tokenizer, expected = open_clip.get_tokenizer(f"local-dir:{FOLDER}"), []
    for row in rows:
        texts = tokenizer([f"{row.question} {answer}" for answer in ANSWERS])
        with torch.no_grad():
            expected.append(model.get_logits(transform(load_image(row))[None], texts)[0][0])
    assert np.ptp(np.stack(expected), axis=1).min() > 1e-3
    for precision, tolerance in {"float32": 1e-4, "bfloat16": 0.5}.items():
        store = cache_llm(rows, ANSWERS, FOLDER, f"{precision}.zarr", precision=precision)
        found = store.read([row.key for row in rows])
        np.testing.assert_allclose(found, np.stack(expected), atol=tolerance)
    if not torch.cuda.is_available():
        with simulated_gpu():
            found = find_teacher(FOLDER).load().score(rows, ANSWERS)
        np.testing.assert_allclose(found, np.stack(expected), atol=2e-3)
    assert store.teacher["kind"] == "open_clip" and CONFIG.read_bytes() == before


def test_open_clip_sees_the_edges_and_refuses_a_text_that_it_would_cut():
    save_open_clip("open-clip-vit", FOLDER)
    spec, rows = find_teacher(FOLDER), edge_rows(Path("edges"))
    assert len(np.unique(spec.load().score(rows, ["yes"]).round(4))) == 3
    with pytest.raises(LogitbankError, match="reads 24 tokens"):
        spec.check(rows, [30 * "very "])


def test_biomedclip_is_scored_again_only_if_its_text_tower_changes(task, capsys):
    save_open_clip("biomedclip", FOLDER.absolute())

    def scored():
        assert run("cache-llm", task, "--model", FOLDER, "--out", "s.zarr") == 0
        return cells_scored(capsys.readouterr().err)

    whole = scored()
    assert whole > 0 == scored()
    edit(Path("model-bert/config.json"), lambda config: config.update(hidden_act="relu"))
    assert scored() == whole
    # Its image tower needs nothing of that.
    Path("model-bert/config.json").unlink()
    assert EncoderSpec.find("model").load().encode([noise(0)]).isfinite().all()


@pytest.mark.parametrize("file", ["model/tokenizer_config.json", "model-bert/config.json"])
def test_no_code_of_a_repository_is_run(file):
    save_open_clip("biomedclip", FOLDER.absolute())
    edit(Path(file), lambda config: config.update(auto_map={"AutoConfig": "own.Config"}))
    with pytest.raises(LogitbankError, match="has `auto_map` in its settings"):
        find_teacher(FOLDER).load()


@pytest.mark.parametrize("name", ["timm-vit", "open-clip-vit"])
def test_missing_weights_and_a_size_that_cuts_are_refused(name):
    tiny_backbones.save(name, FOLDER)
    with pytest.raises(LogitbankError, match="such as 112"):
        EncoderSpec.find("model", size=100)
    (file,) = FOLDER.glob("*.safetensors")
    save_file({k: v.clone() for k, v in load_file(file).items() if "mlp" not in k}, file)
    with pytest.raises(LogitbankError, match=r"(?s)cannot load.*Missing key"):
        EncoderSpec.find("model").load()


@pytest.mark.parametrize(
    ("file", "settings", "weights"),
    [
        ("config.json", {"architecture": "resnet18"}, "model.safetensors"),
        (CONFIG.name, {"model_cfg": {"vision_cfg": {}}}, "open_clip_model.safetensors"),
    ],
)
def test_a_pickle_is_refused_and_a_missing_library_is_named(
    task, capsys, monkeypatch, file, settings, weights
):
    def refusals():
        for command, option in {"cache-features": "--encoder", "cache-llm": "--model"}.items():
            assert run(command, task, option, FOLDER, "--out", "out") == 1
            yield " ".join(capsys.readouterr().err.split())

    FOLDER.mkdir()
    (FOLDER / file).write_text(json.dumps(settings))
    for pickled in ("pytorch_model.bin", "open_clip_pytorch_model.bin"):
        torch.save({}, FOLDER / pickled)
    assert all(f"has no {weights}. Weights must be safetensors" in said for said in refusals())
    save_file({}, FOLDER / weights)
    for library in ("timm", "open_clip"):
        monkeypatch.setitem(sys.modules, library, None)
    assert all("Install logitbank's extra `encoders`" in said for said in refusals())
