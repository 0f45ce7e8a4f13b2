"""The fused engine beside PyTorch. Models this tiny are given to it only here."""

import copy
import logging
import platform
import shutil
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny_backbones
import tiny_models
import torch
from helpers import alternating_rows, needs_bfloat16
from projects import run, shell
from tiny_backbones import noise
from torch import nn

from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.pipeline.api import Model, Trainer, read_task
from logitbank.pipeline.bench.shortlists import searching
from logitbank.pipeline.bench.workload import made_up_answers
from logitbank.pipeline.data.conversations import asking
from logitbank.pipeline.defaults import ENCODER, SMOLVLM
from logitbank.pipeline.runtime import engine
from logitbank.pipeline.runtime.engine import engine_for, example_of
from logitbank.pipeline.runtime.pretrained import load_processor
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.teachers.backbones import FusedBackbone
from logitbank.pipeline.teachers.own_encoder import encoder_of, find_encoder
from logitbank.pipeline.teachers.row_scorers import PlainScorer
from logitbank.pipeline.teachers.trie_scorers import DecoderScorer
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.vlm.fused import FusedLayers
from logitbank.pipeline.vlm.images import ImageEncoder
from logitbank.pipeline.vlm.replies import PlainGenerator, TrieGenerator

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or torch.cuda.is_available(),
    reason="the engine is not used here",
)
ANSWERS = ["left", "left-top", "no"]


@pytest.fixture(autouse=True)
def graphs(tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(engine, "graphs_folder", lambda: tmp_path / "graphs")
    return tmp_path / "graphs"


@pytest.fixture
def rows(tmp_path):
    return alternating_rows(tmp_path / "task", ["Where?", "Is the hook there?"])


def network(seed, activation=nn.GELU):
    torch.manual_seed(seed)
    layers = nn.Linear(64, 256), activation(), nn.Linear(256, 64), nn.BatchNorm1d(64)
    nn.init.normal_(layers[-1].running_mean)
    return nn.Sequential(*layers).eval().requires_grad_(False)


def rows_of_64(count):
    return [example_of(count, 64)]


def assert_agrees(module):
    fused = engine_for(module, rows_of_64, "float32")
    torch.testing.assert_close(fused(inputs := torch.randn(7, 64))[0], module(inputs))


def test_a_kept_graph_holds_no_weights_and_serves_any(graphs, monkeypatch):
    assert_agrees(network(0))
    assert sum(file.stat().st_size for file in graphs.glob("*/*.bin")) < 4 * 64
    with monkeypatch.context() as patch:
        patch.delattr(engine, "_converted")
        assert_agrees(network(1))
    assert_agrees(network(1, nn.Tanh))
    assert len([*graphs.iterdir()]) == 2


def test_a_damaged_or_unwritable_cache_costs_only_time(graphs, tmp_path, monkeypatch):
    assert_agrees(network(0))
    for file in (files := [*graphs.glob("*/*")]):
        for damaged in (b"", file.read_bytes()[:-9], file.read_bytes()[::-1]):
            file.write_bytes(damaged)
            assert_agrees(network(0))
    assert len(files) > 1
    (tmp_path / "file").touch()
    monkeypatch.setattr(engine, "graphs_folder", lambda: tmp_path / "file/graphs")
    assert_agrees(network(0))


def test_what_cannot_be_converted_is_left_to_pytorch(graphs, caplog):
    class Unconvertible(nn.Linear):
        def forward(self, inputs):
            return torch.special.bessel_j0(super().forward(inputs))

    with caplog.at_level(logging.WARNING, engine.log.name):
        engine.log.addHandler(caplog.handler)
        assert engine_for(Unconvertible(64, 4), rows_of_64, "float32") is None
        engine.log.removeHandler(caplog.handler)
    assert "PyTorch will" in caplog.text and not graphs.exists()


def test_a_graph_that_holds_only_for_the_traced_size_is_not_used():
    class OverItsBatch(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs) / len(inputs)

    assert engine_for(OverItsBatch(64, 4), rows_of_64, "float32") is None


@needs_bfloat16
def test_mixed_rounds_only_the_inputs_of_products():
    module, inputs = network(0), example_of(32, 64)
    twin = copy.deepcopy(module)
    for layer in (twin[0], twin[2]):
        layer.weight.copy_(layer.weight.bfloat16())
        layer.register_forward_pre_hook(lambda _, given: given[0].bfloat16().float())
    (found,) = engine_for(module, rows_of_64, "mixed")(inputs)
    assert (found - twin(inputs)).abs().mean() < 0.3 * (found - module(inputs)).abs().mean()


@pytest.mark.slow
def test_the_package_that_reports_home_is_never_imported(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("open('imported', 'w')\nraise ImportError")
    script = (
        "import torch; from logitbank.pipeline.runtime import engine\n"
        "inputs = lambda count: [torch.ones(count, 3000)]\n"
        "assert engine.engine_for(torch.nn.Linear(3000, 3000), inputs, 'float32')"
    )
    in_own_cache = ["env", f"XDG_CACHE_HOME={tmp_path}", sys.executable, "-c"]
    shell([*in_own_cache, script], tmp_path)
    assert [*tmp_path.glob("logitbank/graphs/*")] and not (tmp_path / "imported").exists()
    shell([*in_own_cache, "import openvino"], tmp_path)
    assert (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    "name",
    tiny_models.cases(["idefics3", "smolvlm2", "gemma3", "llava", "instructblip", "blip-vqa"]),
)
@pytest.mark.parametrize("precision", ["float32", pytest.param("mixed", marks=needs_bfloat16)])
def test_a_vlms_scores_are_the_plain_scorers(model_folder, rows, name, precision):
    spec = VlmSpec.find(str(model_folder(name)))
    scorer = replace(spec, precision=precision).load()
    has_fused_tower = any(isinstance(part, FusedLayers) for part in scorer.vlm.model.modules())
    assert has_fused_tower == (name != "llava")
    assert bool(scorer.vlm.fused_language_model) == (name in ("idefics3", "smolvlm2", "llava"))
    errors = np.abs(scorer.score(rows, ANSWERS) - PlainScorer(spec.stock()).score(rows, ANSWERS))
    assert errors.max() < 2e-3 if precision == "float32" else 1e-5 < errors.mean() < 0.3


def test_a_search_and_replies_go_on_from_what_the_engine_remembers(model_folder, rows):
    spec, answers = VlmSpec.find(str(model_folder("idefics3"))), made_up_answers(40)
    vlm, talks = spec.loaded(), [asking(row, spec.prompt) for row in rows]
    found = searching(DecoderScorer(vlm, node_budget=16), rows, answers)()
    expected = DecoderScorer(spec.stock()).score(rows, answers)
    np.testing.assert_allclose(np.sort(found)[:, :10], np.sort(expected)[:, :10], atol=2e-3)
    replies = TrieGenerator(vlm, ImageEncoder(vlm)).reply(talks, 4)
    assert replies == PlainGenerator(spec.stock()).reply(talks, 4)
    assert replies == PlainGenerator(vlm).reply(talks, 4)


def test_a_tower_takes_the_processors_size_where_that_is_not_its_own(model_folder, rows):
    folder = Path(shutil.copytree(model_folder("idefics3"), "smaller"))
    processor = load_processor(folder)
    processor.image_processor.max_image_size["longest_edge"] //= 2
    processor.image_seq_len //= 4
    processor.save_pretrained(folder)
    spec = VlmSpec.find(str(folder))
    scorer, expected = spec.load(), PlainScorer(spec.stock()).score(rows, ANSWERS)
    assert isinstance(scorer.vlm.model.model.vision_model.encoder, FusedLayers)
    np.testing.assert_allclose(scorer.score(rows, ANSWERS), expected, atol=2e-3)


def test_an_encoder_is_freed_as_soon_as_it_is_unloaded(model_folder, rows):
    encoder = find_encoder(model_folder("dinov2"), 2).load()
    encoder.score(rows, ["patches"])
    left = weakref.ref(encoder)
    del encoder
    assert left() is None


@pytest.mark.parametrize("name", tiny_backbones.TRANSFORMERS)
def test_an_encoders_features_are_pytorchs(name, tmp_path, monkeypatch):
    spec = find_encoder(tiny_backbones.save(name, tmp_path)[0], 2)
    fused, images = spec.load(), [noise(n) for n in range(5)]
    monkeypatch.setattr(engine, "MOST_WEIGHTS", 0)
    plain = spec.load()
    assert isinstance(fused.network, FusedBackbone) > isinstance(plain.network, FusedBackbone)
    torch.testing.assert_close(fused.encode(images), plain.encode(images), atol=2e-4, rtol=1e-4)


@needs_bfloat16
@pytest.mark.network
def test_the_real_models_in_mixed_are_as_near_as_the_docs_say(task):
    rows, answers = read_task(task).rows[:4], made_up_answers(30)
    exact, mixed = (VlmSpec.find(SMOLVLM, precision=p).load() for p in ("float32", "mixed"))
    assert 0.001 < np.median(np.abs(mixed.score(rows, answers) - exact.score(rows, answers))) < 0.1
    exact, mixed = (find_encoder(ENCODER, 8, precision=p).load() for p in ("float32", "mixed"))
    features = exact.score(rows, ["patches"])
    assert 1e-4 < np.abs(mixed.score(rows, ["patches"]) - features).mean() < 0.03 * features.std()


@needs_bfloat16
@pytest.mark.parametrize("most_weights", [0, engine.MOST_WEIGHTS])
def test_mixed_features_have_their_own_key(task, model_folder, monkeypatch, most_weights):
    monkeypatch.setattr(engine, "MOST_WEIGHTS", most_weights)
    command = "cache-features", task, "--encoder", model_folder("dinov2")
    for precision in ("float32", "mixed"):
        assert run(*command, "--precision", precision, "--out", f"{precision}.h5") == 0
    exact, mixed = Features(Path("float32.h5")), Features(Path("mixed.h5"))
    assert "precision" not in exact.encoder and exact.fingerprint != mixed.fingerprint
    assert 1e-5 < np.abs(mixed.read(exact.keys) - exact.read(exact.keys)).mean() < 0.02


@needs_bfloat16
def test_a_student_of_mixed_features_answers_where_mixed_is_refused(
    task, model_folder, monkeypatch
):
    features = {"encoder": str(model_folder("dinov2")), "grid": 2, "precision": "mixed"}
    trainer = Trainer("ft", features=features, train={"epochs": 1})
    expected = trainer.train_step(task, "student").ask(noise(0), "Where?")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    assert Model("student").ask(noise(0), "Where?") == pytest.approx(expected, abs=0.02)
    assert encoder_of(Checkpoint("student")).precision == "float32"
    assert len(Model("student").predict(read_task(task).rows[:2])) == 2
    with pytest.raises(LogitbankError, match="slower than float32"):
        find_encoder(features["encoder"], 2, precision="mixed").load()
