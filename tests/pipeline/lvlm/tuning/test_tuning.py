"""Tuning an adapter."""

from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import tuning_memory
from helpers import rows_to_tune_on

from logitbank.cache.bank import Bank
from logitbank.pipeline.lvlm.settings import TuningSettings
from logitbank.pipeline.lvlm.tuning import trainer
from logitbank.pipeline.lvlm.tuning.run import Tuning
from logitbank.pipeline.scoring.tower import BankedEmbeddings
from logitbank.pipeline.teachers.row_scorers import PlainScorer
from logitbank.pipeline.teachers.trie_scorers import DecoderScorer
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.training import loop
from logitbank.pipeline.vlm import images
from logitbank.pipeline.vlm.adapters.adapter import WEIGHTS
from logitbank.stages.project.scaffold import LVLM_PAPER

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
SETTINGS = TuningSettings(rank=4, alpha=4, targets=TARGETS, epochs=2, rate=0.01)
ANSWERS = ["left", "left-top", "no"]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return rows_to_tune_on(tmp_path_factory.mktemp("task") / "task")


@pytest.fixture
def tuning(model_folder, rows, bank):
    return Tuning(
        VlmSpec.find(str(model_folder("qwen2-vl")), memo=bank), "vp-lora", SETTINGS, 0, rows, []
    )


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_only_the_adapter_trains_and_it_reloads_to_the_same(
    tuning, rows, bank, monkeypatch, precision
):
    tuning = replace(tuning, base=replace(tuning.base, precision=precision))
    trained, untouched = tuning.base.stock(), tuning.base.stock()
    with monkeypatch.context() as patch:
        patch.setattr(VlmSpec, "stock", lambda _: trained)
        adapter = tuning.finished(bank)
    assert adapter.about["losses"][1] < adapter.about["losses"][0]
    after = {k.replace(".base_layer", ""): v for k, v in trained.model.state_dict().items()}
    assert all(torch.equal(after[k], v) for k, v in untouched.model.state_dict().items())

    trained.model.eval()
    adapter.publish(Path("tuned"), tuning.base.files.pinned_name)
    reloaded = VlmSpec.find("tuned", precision=precision)
    expected = PlainScorer(trained).score(rows, ANSWERS)
    np.testing.assert_allclose(
        PlainScorer(reloaded.stock()).score(rows, ANSWERS), expected, atol=1e-4
    )
    assert np.abs(PlainScorer(untouched).score(rows, ANSWERS) - expected).max() > 0.5
    if precision == "float32":
        fast = reloaded.load()
        assert isinstance(fast, DecoderScorer)
        np.testing.assert_allclose(fast.score(rows, ANSWERS), expected, rtol=0, atol=2e-3)


def test_peft_loads_a_plain_lora_and_is_not_offered_a_vp_lora(tuning, rows, bank):
    assert "adapter_config.json" not in tuning.finished(bank).files
    adapter, stock = replace(tuning, kind="lora").finished(bank), tuning.base.stock()
    peft.PeftModel.from_pretrained(stock.model, adapter.folder)
    ours = replace(tuning.base, adapter=adapter).load().score(rows, ANSWERS)
    np.testing.assert_allclose(PlainScorer(stock).score(rows, ANSWERS), ours, rtol=0, atol=2e-3)


def test_an_interrupted_run_resumes_to_the_same_bytes_and_sees_no_image_twice(
    tuning, bank, monkeypatch
):
    shuffled = replace(tuning, rows=tuning.rows[::-1])
    expected = shuffled.finished(Bank("other")).files[WEIGHTS]
    calls, losses = [], trainer.answer_losses

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return losses(*arguments)

    monkeypatch.setattr(trainer, "answer_losses", interrupted)
    monkeypatch.setattr(loop, "SAVE_EVERY_SECONDS", 0)
    monkeypatch.setattr(loop, "SAVED_BYTES_A_SECOND", float("inf"))
    encoding = mock.Mock(wraps=images.encode_images)
    monkeypatch.setattr(images, "encode_images", encoding)
    with pytest.raises(KeyboardInterrupt):
        tuning.finished(bank)
    assert tuning.finished(bank).files[WEIGHTS] == expected
    assert len(calls) == 5 and not bank.kept("unfinished")
    assert sum(len(call.args[1]) for call in encoding.call_args_list) == len(tuning.frames)


@pytest.mark.parametrize("placement", ["input", "low-rank"])
def test_checkpointing_changes_no_byte_and_no_key(tuning, placement):
    def tuned(checkpointing):
        settings = SETTINGS.model_copy(
            update={"checkpointing": checkpointing, "placement": placement}
        )
        return replace(tuning, settings=settings).finished(Bank(str(checkpointing)))

    with mock.patch.object(trainer, "checkpoint", wraps=trainer.checkpoint) as checkpoint:
        plain = tuned(None)
        assert not checkpoint.called
        saving = tuned(True)
    assert checkpoint.called and (saving.run, saving.files[WEIGHTS]) == (
        plain.run,
        plain.files[WEIGHTS],
    )


def test_a_cap_on_image_tokens_is_fingerprinted_and_stays_with_the_adapter(
    tuning, rows, bank, model_folder
):
    base, capped = tuning.base, tuning.base.capped(6)
    assert capped.recipe != base.recipe and capped.vision_fingerprint != base.vision_fingerprint
    replace(tuning, base=capped).finished(bank).publish(Path("tuned"), base.files.pinned_name)
    tokens = {levels[0, ..., 0].size for levels in BankedEmbeddings(capped, bank).values()}
    assert tokens and max(tokens) <= 6 and not BankedEmbeddings(base, bank)
    tuned = VlmSpec.find("tuned")
    scores = tuned.load().score(rows, ANSWERS)
    np.testing.assert_allclose(scores, PlainScorer(tuned.stock()).score(rows, ANSWERS), atol=2e-3)
    assert (
        np.abs(scores - replace(tuned, image_tokens=None).load().score(rows, ANSWERS)).max() > 0.1
    )
    fixed = VlmSpec.find(str(model_folder("idefics3")))
    assert fixed.capped(6).recipe == fixed.recipe


@pytest.mark.slow
def test_the_papers_preset_fits_a_gpu_of_24_gb():
    # With 2 GB for the context and for what the allocator wastes.
    peak = tuning_memory.peak_bytes(1920, 1080, LVLM_PAPER["vlm"]["image_tokens"], True)
    assert 2 * 8.29e9 < peak < 22e9


def test_the_chosen_layers_are_spread_evenly():
    def layers(count):
        return TuningSettings(layers=count).shape("lora").layer_numbers(30)

    assert layers(3) == [5, 15, 25] and layers("all") == layers(99) == list(range(30))
    assert all(len(set(layers(n))) == n and layers(n)[0] >= 0 for n in range(1, 31))
