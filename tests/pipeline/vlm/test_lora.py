"""Adapters inside small models of the real classes."""

import functools

import numpy as np
import pytest
import torch
from helpers import rows_to_tune_on
from torch.nn.functional import cross_entropy

from logitbank.pipeline.data.conversations import Exchange, Turn, asking
from logitbank.pipeline.data.images.stills import load_image
from logitbank.pipeline.data.rows import by_frame
from logitbank.pipeline.lvlm.settings import TuningSettings
from logitbank.pipeline.lvlm.tuning import trainer
from logitbank.pipeline.runtime.kernels import use_onednn
from logitbank.pipeline.teachers.row_scorers import PlainScorer
from logitbank.pipeline.teachers.trie_scorers import DecoderScorer
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.vlm.adapters.lora import add_adapter
from logitbank.pipeline.vlm.decoder import Decoder
from logitbank.pipeline.vlm.images import ImageEncoder
from logitbank.pipeline.vlm.replies import PlainGenerator, TrieGenerator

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


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return rows_to_tune_on(tmp_path_factory.mktemp("task") / "task")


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
