"""Tuning an encoder's last blocks from the cached states of the rest."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from helpers import holding, make_task, training_keys
from projects import RECALLING, REHEARSING, SMALL_HEADS, repro, run, set_params, shrink
from safetensors.torch import load_file
from simulated_gpu import simulated_gpu
from tiny_backbones import EXAMPLE, noise

from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import size_of
from logitbank.pipeline.api import Model, Trainer, read_task
from logitbank.pipeline.bench.models import TINY
from logitbank.pipeline.defaults import DINOV2
from logitbank.pipeline.methods import METHODS
from logitbank.pipeline.students.checkpoint import WEIGHTS, Checkpoint
from logitbank.pipeline.students.top import Top
from logitbank.pipeline.teachers.own_encoder import find_encoder

VIT = {**TINY, "num_hidden_layers": 3, "image_size": 224, "patch_size": 56}
KINDS = [
    "dinov2",
    "dinov2_with_registers",
    "vit",
    "deit",
    "clip_vision_model",
    "siglip_vision_model",
]


def saved(kind, **config):
    torch.manual_seed(0)
    model = hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **VIT | config)).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(kind)
    hf.ViTImageProcessorPil().save_pretrained(kind)
    return model


def assert_trunk_and_top_make_the_model(name, model, blocks):
    """With the class and register tokens, which the student's top then does without."""
    spec = find_encoder(name, 4, tuned_blocks=blocks)
    trunk, top = spec.load(), Top(spec.top).eval()
    top.load_state_dict(spec.top_weights())
    pixels = trunk.resizer.pixels([noise(0), noise(1)]).cpu()
    with torch.no_grad():
        whole = model(pixels, output_hidden_states=True)
        # Only CLIP leaves its last norm out of its states.
        is_clip = model.config.model_type == "clip_vision_model"
        tower = getattr(model, "vision_model", model)
        expected = (tower.post_layernorm if is_clip else torch.clone)(whole.last_hidden_state)
        states, grid = whole.hidden_states[-1 - blocks], trunk.network(pixels).flatten(2).mT
        torch.testing.assert_close(grid, states[:, -grid.shape[1] :], atol=1e-3, rtol=1e-3)
        torch.testing.assert_close(top(states), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_trunk_and_top_together_are_the_encoder(kind):
    assert_trunk_and_top_make_the_model(kind, saved(kind), 2)


def test_a_config_may_leave_out_its_defaults_and_a_block_its_biases():
    model, file = saved("vit", qkv_bias=False), Path("vit/config.json")
    config = json.loads(file.read_text())
    del config["hidden_act"], config["layer_norm_eps"]
    file.write_text(json.dumps(config))
    assert_trunk_and_top_make_the_model("vit", model, 1)


@pytest.mark.network
def test_so_are_those_of_the_real_default_encoder():
    model = hf.AutoModel.from_pretrained(find_encoder(DINOV2, 4).files.fetch())
    assert_trunk_and_top_make_the_model(DINOV2, model, 4)


def test_an_encoder_that_cannot_be_cut_is_refused(model_folder):
    saved("vit"), saved("dinov2", use_swiglu_ffn=True), saved("deit", hidden_act="relu")
    for model, blocks, message in [
        (str(model_folder("resnet")), 1, "cannot be tuned"),
        ("dinov2", 1, "cannot be tuned"),
        ("deit", 1, "activation"),
        ("vit", 3, "at most 2"),
        (str(EXAMPLE), 1, "of your own"),
    ]:
        with pytest.raises(LogitbankError, match=message):
            find_encoder(model, 2, tuned_blocks=blocks)


def tuning(method, kind="pooling", **train):
    options = REHEARSING if "rehearse" in method else RECALLING if "recall" in method else {}
    return Trainer(
        method,
        options=options,
        student={"kind": kind, "width": 8, "heads": 2},
        features={"encoder": "dinov2", "grid": 4, "tuned_blocks": 2},
        train={"epochs": 1, "batch_size": 8, **train},
        transfer={"questions_per_frame": 2},
        bank="bank",
    )


def top_of(model):
    weights = load_file(Checkpoint(model.folder).file(WEIGHTS))
    return weights["encoder_top.blocks.0.widen.weight"]


@pytest.mark.parametrize(
    ("method", "kind"),
    [
        *((name, "pooling") for name in METHODS),
        *(("lmt-recall", kind) for kind in ("pooling-standardised", "light", "visualbert")),
    ],
)
def test_every_method_tunes_the_top_from_where_it_was(method, kind):
    saved("dinov2")
    pretrained = find_encoder("dinov2", 4, tuned_blocks=2).top_weights()["blocks.0.widen.weight"]
    tasks = [make_task(Path(name), n, train=3, val=0, test=1) for n, name in enumerate("ab")]
    teacher = {"model": "dinov2", "fitted": SMALL_HEADS}
    first = tuning(method, kind).train_step(tasks[0], "1", teachers=teacher)
    second = tuning(method, kind).train_step(tasks[1], "2", after=first, teachers=teacher)
    for before, after in [(pretrained, top_of(first)), (top_of(first), top_of(second))]:
        assert 0 < (after - before).abs().max() < 1e-3
    shutil.rmtree("dinov2")
    (row, *_), model = (rows := read_task(tasks[0]).split("test")), Model("2")
    answer, chance = next(iter(model.ask(row.path, row.question).items()))
    assert model.predict(rows)[f"p({answer})"][0] == pytest.approx(chance, abs=1e-4)


def test_it_trains_and_looks_on_a_gpu(task):
    saved("dinov2")
    row = read_task(task).rows[0]
    with simulated_gpu():
        for method in ("der++", "lmt-recall"):
            first = tuning(method).train_step(task, f"{method}-1")
            second = tuning(method).train_step(task, f"{method}-2", after=first)
            assert second.look(row.path, row.question).attention.sum() == pytest.approx(1)


@pytest.mark.slow
def test_a_project_plans_tunes_and_retires_students_and_teachers(capsys):
    saved("dinov2")
    tasks = [make_task(Path(name), n, train=10) for n, name in enumerate("ab")]
    listed = "--task", "a", "--task", "b", "--method", "lmt-transfer"
    assert run("init", ".", "--preset", "accurate", *listed) == 0
    shrink(Path(), "dinov2")
    teacher = {"model": "dinov2", "fitted": SMALL_HEADS | {"grid": 4, "tuned_blocks": 1}}
    set_params(features={"grid": 4, "tuned_blocks": 2}, transfer={"teachers": [teacher]})
    capsys.readouterr()
    assert run("plan", "--json") == 0
    plan = {line["stage"]: line for line in json.loads(capsys.readouterr().out)["stages"]}
    features, students = (
        next(line for name, line in plan.items() if name.startswith(stage))
        for stage in ("cache-features", "train-student")
    )
    assert features["bytes"] == features["to_do"] * 16 * 32 * 4 > 0 and students["seconds"] > 0
    repro()
    weights = Path("work/step-1/models/lmt-transfer/seed-0", WEIGHTS)
    assert students["bytes"] == pytest.approx(size_of(weights), rel=0.05)
    heads = [Checkpoint(run) for run in Path(".logitbank/runs").iterdir()]
    heads = [head for head in heads if head.about["method"] == "fitted-head"]
    assert heads and all("boxes" in head.about["curves"]["terms"] for head in heads)
    assert all(top_of(head).any() for head in heads)

    traces = training_keys(tasks[0])
    assert holding(traces, ".logitbank") and holding(traces, "work")
    assert run("retire", "a", "--yes") == 0
    assert holding(traces, ".logitbank", "work", ".dvc") == []
    assert "train-student-2" not in repro()
    set_params(features={"tuned_blocks": 1})
    assert run("survey") == 1 and "`features.tuned_blocks` to 2" in capsys.readouterr().err
