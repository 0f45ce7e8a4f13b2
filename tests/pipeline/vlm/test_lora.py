"""The scan against its equations, and adapters inside small models of the real classes."""

import functools
from dataclasses import replace
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from helpers import make_task
from PIL import Image
from torch.nn.functional import cross_entropy, softplus

from logitbank.cache.bank import Bank
from logitbank.pipeline.data.conversations import Exchange, Turn, asking
from logitbank.pipeline.data.images import load_image
from logitbank.pipeline.data.rows import by_frame
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.lvlm.settings import TuningSettings
from logitbank.pipeline.lvlm.tuning import trainer
from logitbank.pipeline.lvlm.tuning.run import Tuning
from logitbank.pipeline.runtime.onednn import use_onednn
from logitbank.pipeline.teachers.decoder_scorer import DecoderScorer
from logitbank.pipeline.teachers.plain_scorer import PlainScorer
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.training import loop
from logitbank.pipeline.vlm import scan
from logitbank.pipeline.vlm.adapter import WEIGHTS
from logitbank.pipeline.vlm.decoder import Decoder
from logitbank.pipeline.vlm.generators import PlainGenerator, TrieGenerator
from logitbank.pipeline.vlm.image_encoder import ImageEncoder
from logitbank.pipeline.vlm.lora import add_adapter
from logitbank.pipeline.vlm.vss import STATES, FourWayScan

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
SETTINGS = TuningSettings(rank=4, alpha=4, targets=TARGETS, epochs=2, rate=0.01)
ANSWERS = ["left", "left-top", "no"]
CASES = [
    ("idefics3", "lora", "input"),
    ("idefics3", "vp-lora", "input"),
    ("llava", "vp-lora", "low-rank"),
    ("qwen2-vl", "vp-lora", "input"),
    ("qwen2.5-vl", "vp-lora", "low-rank"),
    ("qwen3-vl", "vp-lora", "input"),
]


def step_by_step(module, grid):
    """SS2D on one image, a cell at a time, straight from its equations."""
    height, width, _ = grid.shape
    by_row = [(r, c) for r in range(height) for c in range(width)]
    by_column = [(r, c) for c in range(width) for r in range(height)]
    result = torch.zeros_like(grid)
    for n, order in enumerate([by_row, by_column, by_row[::-1], by_column[::-1]]):
        state, a = 0, -module.a_log[n].exp()
        for cell in order:
            u = grid[cell]
            s, b, c = module.select[n](u).split([module.step[n].in_features, STATES, STATES])
            delta = softplus(module.step[n](s))
            state = (delta * a).exp() * state + delta * b[:, None] * u
            result[cell] = result[cell] + c @ state + module.skip[n] * u
    return result


@pytest.mark.parametrize("grid", [(1, 1), (1, 2), (3, 5), (4, 4), (7, 2)])
def test_the_scan_equals_a_loop_in_value_and_gradient(grid, monkeypatch):
    monkeypatch.setitem(scan.TILE_VALUES, "cpu", 3 * grid[0] * grid[1] * STATES * 6)
    torch.manual_seed(0)
    module = FourWayScan(6, 2).double()
    for parameter in module.parameters():
        parameter.data += torch.randn_like(parameter)
    images = torch.randn(2, *grid, 6, dtype=torch.double, requires_grad=True)
    weights, inputs = torch.randn_like(images), [images, *module.parameters()]
    fast, slow = module(images), torch.stack([step_by_step(module, image) for image in images])
    torch.testing.assert_close(fast, slow)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, weights) for y in (fast, slow)))


def test_the_scan_starts_as_published():
    torch.manual_seed(0)
    module = FourWayScan(256, 4)
    steps = softplus(torch.cat([layer.bias for layer in module.step]))
    assert 0.001 <= steps.min() < 0.0012 and 0.09 < steps.max() <= 0.1
    assert 0.49 < module.step[0].weight.abs().max() <= 0.5
    torch.testing.assert_close(module.a_log[2, :, 9].exp(), torch.arange(1.0, 17))


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """One of the frames is wider than high, which Qwen-VL keeps."""
    task = make_task(tmp_path_factory.mktemp("task") / "task", train=3)
    Image.open(task / "images/train-000.png").resize((96, 48)).save(task / "images/train-000.png")
    return [row for frame in by_frame(read_task(task).split("train")) for row in frame[:2]]


@pytest.fixture(scope="module")
def adapted(model_folder):
    @functools.cache
    def model(name, kind, placement):
        """As after tuning: no weight of the adapter is zero."""
        vlm = VlmSpec.find(str(model_folder(name))).stock()
        torch.manual_seed(0)
        own = add_adapter(vlm, SETTINGS.model_copy(update={"placement": placement}).shape(kind))
        for parameter in own.values():
            parameter.data += 0.1 * torch.randn_like(parameter)
        return vlm, own

    return model


@pytest.mark.parametrize(("name", "kind", "placement"), CASES)
class TestEveryAdapter:
    def test_a_new_one_changes_nothing(self, model_folder, rows, name, kind, placement):
        vlm = VlmSpec.find(str(model_folder(name))).stock()
        inputs = vlm.inputs(load_image(rows[0]), rows[0].question)
        before = vlm.model(**inputs).logits
        add_adapter(vlm, SETTINGS.model_copy(update={"placement": placement}).shape(kind))
        assert torch.equal(vlm.model(**inputs).logits, before)

    def test_logits_ignore_later_tokens_and_other_rows(self, adapted, rows, name, kind, placement):
        vlm, _ = adapted(name, kind, placement)

        def logits(*asked):
            images = [[load_image(row)] for row, _ in asked]
            texts = [vlm.tokenization.prompt_text(question) for _, question in asked]
            inputs = vlm.processor(images=images, text=texts, padding=True, return_tensors="pt")
            return vlm.model(**inputs.to(vlm.model.device)).logits[0], inputs.input_ids[0]

        alone, tokens = logits((rows[0], "Where is it?"))
        longer, others = logits((rows[0], "Where is the other one?"))
        shared = int((tokens == others[: len(tokens)]).cumprod(0).sum())
        torch.testing.assert_close(longer[:shared], alone[:shared], atol=1e-4, rtol=0)
        assert not torch.allclose(longer[shared], alone[shared], atol=1e-2)
        beside, _ = logits((rows[0], "Where is it?"), (rows[2], "What is the state of the hook?"))
        torch.testing.assert_close(beside[: len(alone)], alone, atol=1e-4, rtol=0)

    def test_the_fast_scorer_agrees_with_plain(self, adapted, rows, name, kind, placement):
        vlm, _ = adapted(name, kind, placement)
        expected = PlainScorer(vlm).score(rows, ANSWERS)
        for budget in (4, 4096):
            scores = DecoderScorer(vlm, budget).score(rows, ANSWERS)
            np.testing.assert_allclose(scores, expected, rtol=0, atol=2e-3)

    def test_replies_agree_with_and_without_a_cache(self, adapted, rows, name, kind, placement):
        vlm, _ = adapted(name, kind, placement)
        first = asking(rows[0], "{question}")
        later = (*first, Turn("assistant", ("no",)), Turn("user", ("And here?", rows[2])))
        talks = [first, asking(rows[1], "{question}"), later, (Turn("user", ("Hello?",)),)]
        expected = PlainGenerator(vlm, use_cache=False).reply(talks, 8)
        assert len(set(expected)) > 1
        assert PlainGenerator(vlm, use_cache=True).reply(talks, 8) == expected
        assert TrieGenerator(vlm, ImageEncoder(vlm)).reply(talks, 8) == expected

    def test_the_loss_is_on_answers_only(self, adapted, rows, name, kind, placement, monkeypatch):
        vlm, own = adapted(name, kind, placement)
        total = count = 0
        for row in rows:
            target = torch.tensor(
                vlm.tokenization.answer_tokens(row.answer), device=vlm.model.device
            )
            inputs = dict(vlm.inputs(load_image(row), row.question))
            logits = vlm.model(**PlainScorer(vlm)._followed_by(inputs, target[:-1])).logits
            total += cross_entropy(logits[0, -len(target) :], target, reduction="sum")
            count += len(target)
        expected = torch.autograd.grad(total / count, list(own.values()))

        use_onednn(vlm.model)
        monkeypatch.setattr(trainer, "TOKENS_AT_ONCE", 130)
        frames = [
            [Exchange.of(r, vlm.tokenization.prompt) for r in frame] for frame in by_frame(rows)
        ]
        loss = sum(trainer.answer_losses(Decoder(vlm), ImageEncoder(vlm), frames))
        torch.testing.assert_close(loss, total / count)
        found = torch.autograd.grad(loss, list(own.values()))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def test_the_blocks_read_each_image_as_its_own_grid_and_no_text(adapted, rows):
    vlm, _ = adapted("qwen2-vl", "vp-lora", "input")
    # Queries, keys and values share a block. Each of the other four layers has its own.
    assert len(vlm.model.vss) == 2 * 5
    block, shapes, changed = next(iter(vlm.model.vss.values())), [], []
    inputs = vlm.inputs(load_image(rows[0]), "Where?")
    with (
        block.block.register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape)),
        block.register_forward_hook(
            lambda _, given, out: changed.append((given[0] != out).any(-1))
        ),
    ):
        vlm.model(**inputs)
    assert shapes == [(1, 2, 4, 32)]
    assert torch.equal(changed[0], inputs.input_ids == vlm.model.config.image_token_id)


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
    monkeypatch.setattr("logitbank.pipeline.vlm.image_encoder.encode_image", None)
    with pytest.raises(KeyboardInterrupt):
        tuning.finished(bank)
    assert tuning.finished(bank).files[WEIGHTS] == expected
    assert len(calls) == 5 and not bank.kept("unfinished")


def test_the_chosen_layers_are_spread_evenly():
    def layers(count):
        return TuningSettings(layers=count).shape("lora").layer_numbers(30)

    assert layers(3) == [5, 15, 25] and layers("all") == layers(99) == list(range(30))
    assert all(len(set(layers(n))) == n and layers(n)[0] >= 0 for n in range(1, 31))
