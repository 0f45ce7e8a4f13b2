"""CLIP, SigLIP and their kin give their own image-text logit."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny_contrastive
import torch
import transformers
from helpers import edit_rows
from PIL import Image
from projects import run
from tiny_models import edge_rows

from logitbank.cache.errors import LogitbankError
from logitbank.cache.store import Store
from logitbank.pipeline.api import cache_llm, read_task
from logitbank.pipeline.scoring.teacher_choice import find_teacher
from logitbank.pipeline.teachers.contrastive import ContrastiveProcessor

ANSWERS, PROMPT = ["yes", "left-top", "the hook is cutting"], "{question} It is {answer}."


def by_transformers(name, rows, length=None, side=None, case=str):
    """One forward pass of the whole model for each row and answer.

    With `side`, an image is first made a square that the processor has no need to crop.
    """
    model = transformers.AutoModel.from_pretrained(name).eval()
    processor = transformers.AutoProcessor.from_pretrained(name, backend="pil")
    padding = {"padding": "max_length", "max_length": length} if length else {}

    def logit(row, answer):
        text, image = (
            case(PROMPT.format(question=row.question, answer=answer)),
            Image.open(row.path),
        )
        image = image.resize((side, side), Image.Resampling.BICUBIC) if side else image
        inputs = processor(text=[text], images=[image], return_tensors="pt", **padding)
        return model(**inputs).logits_per_image.item()

    with torch.no_grad():
        return np.array([[logit(row, answer) for answer in ANSWERS] for row in rows])


@pytest.mark.parametrize("name", tiny_contrastive.NAMES)
def test_it_agrees_with_the_models_own_forward_pass(task, name):
    folder = tiny_contrastive.save(name, Path(name))
    rows = [*edge_rows(Path("edges")), *read_task(task).rows[3:8]]
    store = cache_llm(rows, ANSWERS, folder, "s.zarr", prompt=PROMPT)
    options = {"length": 80} if name.startswith("siglip") else {"side": 32}
    case = str.lower if name.startswith("siglip2") else str
    expected = by_transformers(folder, rows, case=case, **options)
    assert min(np.abs(expected[n] - expected[0]).max() for n in (1, 2)) > 0.01
    np.testing.assert_allclose(store.read([row.key for row in rows]), expected, atol=2e-3)
    assert store.quantity == "logits" and expected.std() > 0.02


@pytest.mark.slow
@pytest.mark.network
def test_real_siglip_agrees_with_transformers(task):
    name, rows = "google/siglip-base-patch16-224", read_task(task).rows[4:6]
    store = cache_llm(rows, ANSWERS, name, "s.zarr", prompt=PROMPT)
    expected = by_transformers(name, rows, 64)
    np.testing.assert_allclose(store.read([row.key for row in rows]), expected, atol=2e-3)


@pytest.mark.network
def test_real_siglip_2_gets_the_tokens_that_transformers_own_class_for_it_gives():
    spec = find_teacher("google/siglip2-base-patch16-224")
    folder = spec.files.fetch(weights=False)
    tokenizer = transformers.Siglip2Tokenizer.from_pretrained(folder)
    expected = tokenizer(["Is it the CT? Yes"], padding="max_length", max_length=64).input_ids
    found = ContrastiveProcessor(folder).tokens([spec.text("Is it the CT?", "Yes")])
    assert found.input_ids.tolist() == expected


def test_an_answer_that_the_tokenizer_cannot_write_is_refused(task):
    spec, rows = find_teacher(tiny_contrastive.save("siglip2", Path("m"))), read_task(task).rows
    for use in (spec.check, spec.load().score):
        with pytest.raises(LogitbankError, match="no token for part of the answer '腎臓'"):
            use(rows[:1], ["yes", "腎臓"])


def test_each_image_and_each_text_is_encoded_once(task):
    scorer = find_teacher(tiny_contrastive.save("clip", Path("clip"))).load()
    rows, counts = read_task(task).rows, {"vision_model": 0, "text_model": 0}
    for tower in counts:

        def count(_, __, output, tower=tower):
            counts[tower] += len(output.last_hidden_state)

        getattr(scorer.model, tower).register_forward_hook(count)
    for split in ("train", "val", "test"):
        scorer.score([row for row in rows if row.split == split], ANSWERS)
    texts = len({row.question for row in rows}) * len(ANSWERS)
    assert counts == {"vision_model": 7, "text_model": texts}


def test_the_command_scores_only_what_is_new_and_a_prompt_is_part_of_the_teacher(task, capsys):
    given = "cache-llm", task, "--model", tiny_contrastive.save("siglip", Path("m")), "--json"
    scored = []
    for prompt in ("A photo of {answer}", "A photo of {answer}", "{answer}"):
        assert run(*given, "--prompt", prompt, "--out", "s.zarr") == 0
        scored.append(json.loads(capsys.readouterr().out)["scored"])
    assert scored[0] == scored[2] > scored[1] == 0
    assert Store("s.zarr").teacher["prompt"] == "{answer}" and run("inspect", "s.zarr") == 0


def test_braces_in_a_question_stay_text():
    spec = find_teacher(tiny_contrastive.save("clip", Path("clip")))
    assert spec.text("Is {answer} here?", "{question}") == "Is {answer} here? {question}"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--prompt", "Only {question}"], "its prompt needs {answer}"),
        (["--precision", "int8"], "float32 or bfloat16"),
        ([], "The teacher reads 80 tokens"),
    ],
)
def test_what_it_cannot_do_is_refused(task, capsys, options, cause):
    edit_rows(task, lambda rows: [rows[0] | {"question": "Why " * 70 + "?"}, *rows[1:]])
    model = tiny_contrastive.save("clip", Path("clip"))
    assert run("cache-llm", task, "--model", model, "--out", "s.zarr", *options) == 1
    assert cause in capsys.readouterr().err
