"""The grounding model."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from helpers import make_task
from torch.nn.functional import gelu

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.boxes import (
    box_scores,
    question_only_boxes,
)
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.defaults import RESNET
from logitbank.pipeline.lvlm.grounding.checkpoint import BASELINES, WITH_REPLIES
from logitbank.pipeline.lvlm.grounding.examples import Examples
from logitbank.pipeline.lvlm.grounding.model import Alignment, Grounder, grounding_loss, new_vit
from logitbank.pipeline.lvlm.grounding.run import Grounding, find_vit
from logitbank.pipeline.lvlm.grounding.trainer import load_grounder, predict
from logitbank.pipeline.lvlm.settings import GroundingSettings
from logitbank.pipeline.teachers.encoders import EncoderSpec
from logitbank.stages.project.scaffold import LVLM_PAPER

SMALL = GroundingSettings(width=16, heads=2, epochs=1)
AS_IN_THE_PAPER = SMALL.model_copy(update={"gate": "flat", "readout": "mean"})


def test_the_loss_by_hand_and_a_row_without_a_box_teaches_only_its_answer():
    boxes = torch.tensor([[0.3, 0.3, 0.2, 0.2], [0.5, 0.5, 0.1, 0.1]], requires_grad=True)
    truth = torch.tensor([[0.1, 0.1, 0.3, 0.3], 4 * [math.nan]])
    loss = grounding_loss(torch.zeros(2, 3), boxes, torch.tensor([0, 1]), truth)
    assert loss.item() == pytest.approx(math.log(3) + 0.2 + 1 - (1 / 7 - 2 / 9))
    loss.backward()
    assert boxes.grad[0].any() and torch.equal(boxes.grad[1], torch.zeros(4))


def test_the_alignment_is_focal_modulation_of_the_reply_alone():
    torch.manual_seed(0)
    module, tokens = Alignment(4), torch.randn(1, 7, 4)
    x = tokens[0, :3] + 0.1 * module.project(tokens[0, :3])
    query, z0, gates = module.split(x).split([4, 4, 3], dim=-1)
    z1 = gelu(module.levels[0](z0.T).T)
    z2 = gelu(module.levels[1](z1.T).T)
    mixed = gates[:, :1] * z1 + gates[:, 1:2] * z2 + gates[:, 2:] * gelu(z2.mean(0))
    found = module(tokens, torch.arange(7)[None] < 3)[0, :3]
    torch.testing.assert_close(found, module.out(query * module.modulate(mixed)))


@pytest.mark.parametrize("settings", [SMALL, AS_IN_THE_PAPER])
@pytest.mark.parametrize("design", WITH_REPLIES + BASELINES)
def test_a_row_depends_on_its_own_inputs_and_on_no_other_row(design, settings):
    torch.manual_seed(0)
    model = Grounder(settings, design, (9, 5), 3, new_vit(settings, None)).eval()
    assert (model.coattention is None) == (design == "gvle")
    assert (model.alignment is not None) == (design == "aligned")
    patches = torch.randn(2, 9, 5)
    alone = model(patches[:1], ["Where?"], ["left"])
    beside = model(patches, ["Where?", 20 * "long "], ["left", 40 * "longer "])
    torch.testing.assert_close([part[:1] for part in beside], list(alone), atol=1e-5, rtol=0)
    for other in [
        (patches[1:], ["Where?"], ["left"]),
        (patches[:1], ["Which?"], ["left"]),
        (patches[:1], ["Where?"], ["top"]),
    ]:
        assert not torch.allclose(model(*other)[1], alone[1], atol=1e-6)


def test_the_papers_sizes():
    settings = GroundingSettings(**LVLM_PAPER["grounding"])
    with torch.device("meta"):
        model = Grounder(settings, "aligned", (25, 512), 18, new_vit(settings, None))
    assert model.fusion.text.weight.shape == model.fusion.patches.weight.shape == (19200, 19200)
    assert [
        len(part) for part in (model.coattention.text, model.coattention.guided, model.blocks)
    ] == [6, 6, 12]


@pytest.mark.network
@pytest.mark.slow
def test_it_learns_to_find_the_demos_tools_with_a_real_encoder(bank):
    task = read_task(make_task(Path("task"), train=48, test=12))
    encoder = EncoderSpec.find(RESNET, 5, bank)
    training, test = (
        [r for r in task.split(s) if "Where" in r.question] for s in ("train", "test")
    )
    taught, held_out = (
        replace(Examples.of(rows, encoder, bank), replies=[row.answer for row in rows])
        for rows in (training, test)
    )
    settings = GroundingSettings(epochs=20, batch_size=8)
    answers, boxes = predict(
        Grounding("aligned", settings, 0, taught, encoder, None).finished(bank), held_out
    )
    floor = question_only_boxes(training, taught.boxes, test)
    assert (
        box_scores(held_out.boxes, floor)["miou"]
        < 0.3
        < 0.5
        < box_scores(held_out.boxes, boxes)["miou"]
    )
    assert answers == [row.answer for row in test]


@pytest.mark.parametrize("family", ["ViT", "DeiT"])
def test_a_pretrained_encoder_is_the_start_and_is_saved_with_the_rest(
    family, task, bank, model_folder
):
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    vit = getattr(transformers, f"{family}ForImageClassification")(
        getattr(transformers, f"{family}Config")(**sizes)
    )
    vit.save_pretrained("vit")
    settings = AS_IN_THE_PAPER.model_copy(update={"rate": 1e-5})
    encoder = EncoderSpec.find(str(model_folder("resnet")), 2, bank)
    examples = Examples.of(read_task(task).split("train"), encoder, bank)
    saved = Grounding(
        "gvle", settings, 0, examples, encoder, find_vit("vit", settings, bank)
    ).finished(bank)
    start = next(part for part in vit.modules() if isinstance(part, torch.nn.ModuleList))
    pairs = zip(load_grounder(saved).blocks.parameters(), start.parameters(), strict=True)
    assert 0 < max((ours.cpu() - theirs).abs().max() for ours, theirs in pairs) < 1e-4
    with pytest.raises(LogitbankError, match="of width 16"):
        find_vit("vit", GroundingSettings(), bank)
