"""A VLM's replies, and the answers that they stand for."""

import pytest
import tiny_models

from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.lvlm.cached_generator import CachedGenerator
from logitbank.pipeline.report import lvlm as lvlm
from logitbank.pipeline.teachers.vlm import VlmSpec


@pytest.mark.parametrize(
    "name", tiny_models.cases(["blip-vqa", "git", "instructblip-llama", "llava-mistral"])
)
def test_any_vlm_is_scored_and_a_reply_that_names_no_answer_goes_by_v(
    task, bank, model_folder, name
):
    rows, spec = read_task(task).split("test")[:2], VlmSpec.find(str(model_folder(name)), memo=bank)
    said, known = CachedGenerator(spec, bank).answers(rows, ["yes", "no"]), ["yes", "no"]
    assert all(own.reply and "short answer" not in own.reply.lower() for own in said)
    assert [own.answer for own in said] == [
        known[n] for n in spec.load().score(rows, known).argmin(1)
    ]
