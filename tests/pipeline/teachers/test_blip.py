"""BLIP against transformers' own processor and loss, one unpadded row at a time."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import alternating_rows, write_csv
from PIL import Image
from projects import run, set_params

from logitbank.cache.errors import LogitbankError
from logitbank.cache.keys import digest
from logitbank.cache.store import Store
from logitbank.pipeline import api
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.defaults import BLIP, PROMPT
from logitbank.pipeline.scoring.fill import fill
from logitbank.pipeline.scoring.passes import TeacherPass
from logitbank.pipeline.teachers.row_scorers import PlainScorer
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.teachers.vlm_states import ImageStatesSpec, PromptStateSpec

pytestmark = pytest.mark.network
TOLERANCE = 2e-3
QUESTIONS = ["Where?", "What is on the left side of the white oven, behind the armchair?"]
ANSWERS = ["left", "left-top", "left-top corner", "no", "garbage_bin", "2", "red, white"]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return alternating_rows(tmp_path_factory.mktemp("task"), QUESTIONS)


@pytest.fixture(scope="module")
def folder(model_folder):
    return str(model_folder("blip-vqa"))


def stock(folder):
    model = transformers.BlipForQuestionAnswering.from_pretrained(folder)
    return model, transformers.BlipProcessor.from_pretrained(folder)


@torch.inference_mode()
def loss_by_transformers(model, processor, row, answer):
    """The summed loss of `[DEC] answer [SEP]`, after the bare question."""
    inputs = processor(images=Image.open(row.path), text=row.question, return_tensors="pt")
    labels = processor.tokenizer(answer, return_tensors="pt").input_ids
    labels[0, 0] = model.config.text_config.bos_token_id
    return model(**inputs, labels=labels).loss.item() * (labels.shape[1] - 1)


@pytest.fixture(scope="module")
def exact(folder, rows):
    model = stock(folder)
    return np.array([[loss_by_transformers(*model, row, a) for a in ANSWERS] for row in rows])


@pytest.mark.parametrize("top", [2, None])
def test_a_batch_of_long_and_short_questions_scores_as_single_rows(folder, rows, exact, top):
    store = api.cache_llm(rows, ANSWERS, folder, "blip.zarr", top=top)
    bars = np.sort(exact)[:, (top or len(ANSWERS)) - 1, None]
    found = api.WithLogits(rows, rows, store, answers=ANSWERS)
    losses = [1 / np.where(logits, logits, np.nan) for _, logits in found]
    expected = np.where(exact <= bars, exact, np.nan)
    np.testing.assert_allclose(losses, expected, rtol=0, atol=TOLERANCE)
    again = api.cache_llm(rows, ANSWERS, store, "again.zarr")
    assert again.fingerprint == store.fingerprint


def test_keys_are_made_once_an_image_and_a_question_and_logits_only_where_needed(
    folder, rows, monkeypatch
):
    scorer, made, projected = VlmSpec.find(folder).load(), [], []
    model, totals = scorer.vlm.model, scorer.vocabulary._log_totals
    for bert in (model.text_encoder, model.text_decoder.bert):
        keys = bert.encoder.layer[0].crossattention.self.key
        keys.register_forward_hook(lambda _, __, output: made.append(output.shape[:-1]))
    monkeypatch.setattr(
        scorer.vocabulary, "_log_totals", lambda s: projected.append(len(s)) or totals(s)
    )
    scorer.score(rows, ["left", "left top", "no"])
    tokens = sum(len(scorer.vlm.processor.tokenizer(row.question).input_ids) for row in rows)
    assert made == [(2, 17), (tokens,)]
    # The start, `left`, `left top` and `no`. No end token is run.
    assert projected == [4 * len(rows)]


def test_the_plain_scorers_cells_are_reused_and_vouch_for_new_ones(folder, rows, exact, bank):
    spec = VlmSpec.find(folder)
    # As release 6b8acb7 wrote it.
    recipe = {"kind": "vlm", "files": spec.files.digests, "prompt": "{question}"}
    old = bank.partition(digest(recipe | {"precision": "float32", "scoring_version": 1}))
    plain = PlainScorer(spec.stock()).score(rows, ANSWERS[:2])
    old.add([row.key for row in rows], ANSWERS[:2], plain, "")
    cells, hits = fill(TeacherPass(spec, rows, ANSWERS), bank)
    assert (hits.reused, hits.scored) == (2 * len(rows), 5 * len(rows))
    np.testing.assert_allclose(cells.read(), exact, rtol=0, atol=TOLERANCE)


def test_only_a_model_for_answering_gets_the_bare_question_by_default(folder, model_folder):
    assert VlmSpec.find(folder).prompt == "{question}"
    assert VlmSpec.find(folder, "Say: {question}").prompt == "Say: {question}"
    assert VlmSpec.find(folder, PROMPT).prompt == PROMPT
    assert VlmSpec.find(str(model_folder("instructblip"))).prompt == PROMPT


def test_its_states_are_transformers_own(folder, rows):
    (model, processor), spec, seen = stock(folder), VlmSpec.find(folder), []
    for part in (model.vision_model.post_layernorm, model.text_decoder.cls.predictions.transform):
        part.register_forward_hook(lambda _, __, output: seen.append(output[0]))
    loss_by_transformers(model, processor, rows[0], "no")
    found = (
        kind.load().score(rows, []) for kind in (ImageStatesSpec(spec, 4), PromptStateSpec(spec))
    )
    for states, expected in zip(found, (seen[0][1:], seen[-1][0]), strict=True):
        np.testing.assert_allclose(states[0, 0], expected, rtol=0, atol=1e-3)


def test_a_question_that_is_too_long_is_refused(folder, rows):
    with pytest.raises(LogitbankError, match=r"BLIP reads 512 tokens\. Shorten 'why why"):
        VlmSpec.find(folder).load().score([replace(rows[0], question="why " * 511)], ["no"])


def test_the_refusal_names_the_question_or_answer_that_has_too_many_tokens(folder, rows):
    scorer = VlmSpec.find(folder).load()
    # The first has more letters, and fits.
    asked = [replace(rows[0], question=text) for text in ("because " * 500, "?" * 511)]
    with pytest.raises(LogitbankError, match=r"BLIP reads 512 tokens\. Shorten '\?\?"):
        scorer.score(asked, ["no"])
    with pytest.raises(LogitbankError, match=r"BLIP reads 512 tokens\. Shorten 'so so"):
        scorer.score(rows, ["no", "so " * 512])


@pytest.mark.parametrize("answers", [["no"], ["left", "Left", "léft", "left top"]])
def test_odd_questions_and_answers_with_the_same_tokens_score_as_single_rows(folder, rows, answers):
    questions = ["\u0301", "why " * 510, "胆 🙂?", *(f"What is {n}?" for n in range(3))]
    asked, spec = [replace(rows[0], question=text) for text in questions], VlmSpec.find(folder)
    expected = PlainScorer(spec.stock()).score(asked, answers)
    np.testing.assert_allclose(spec.load().score(asked, answers), expected, rtol=0, atol=TOLERANCE)


def test_cache_llm_refuses_an_answer_with_no_tokens(folder, task, capsys):
    # BERT's tokenizer drops an accent that stands alone.
    Path("labels.json").write_text(json.dumps([*read_task(task).answers(), "\u0301"]))
    options = "--model", folder, "--labels", "labels.json", "--out", "blip.zarr"
    assert run("cache-llm", task, *options) == 1
    assert "has no tokens" in capsys.readouterr().err and not Path("blip.zarr").exists()


def test_the_real_model_knows_a_colour_and_gives_transformers_own_loss(tmp_path):
    asked = {"red": "What color is this?", "blue": "What is the color of this whole picture?"}
    for colour in asked:
        Image.new("RGB", (64, 48), colour).save(f"{colour}.png")
    lines = [{"image": f"{c}.png", "question": q, "answer": c} for c, q in asked.items()]
    write_csv(tmp_path / "qa.csv", lines)
    rows, spec = read_task(tmp_path).rows, VlmSpec.find(BLIP)
    scores = spec.load().score(rows, ["red", "blue", "dark red"])
    assert scores.argmin(1).tolist() == [0, 1]
    expected = loss_by_transformers(*stock(spec.files.fetch()), rows[0], "dark red")
    assert scores[0, 2] == pytest.approx(expected, abs=TOLERANCE)


def test_a_project_accepts_the_store_of_its_default_prompt_and_no_other(project, folder, capsys):
    set_params(teacher={"model": folder, "prompt": None})
    assert run("cache-llm", "--step", 2) == 0
    assert Store(Path("work/step-2/train/vlm/scores.zarr")).teacher["prompt"] == "{question}"
    assert run("weights", "--step", 2) == 0
    for prompt in ("Say: {question}", PROMPT):
        set_params(teacher={"prompt": prompt})
        assert run("weights", "--step", 2) == 1 and "another prompt" in capsys.readouterr().err
    assert run("cache-llm", "--step", 2) == 0 and run("weights", "--step", 2) == 0
    assert Store(Path("work/step-2/train/vlm/scores.zarr")).teacher["prompt"] == PROMPT
