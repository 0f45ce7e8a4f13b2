"""Each fast kernel beside its obvious twin."""

import copy
import random
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.runtime.int8 import use_int8
from logitbank.pipeline.runtime.onednn import use_onednn
from logitbank.pipeline.scoring.filling import TeacherPass, fill
from logitbank.pipeline.teachers.vlm import VlmSpec
from logitbank.pipeline.vlm import answer_spans, attention, prefetcher
from logitbank.pipeline.vlm.tree_attention import TreeAttention
from logitbank.pipeline.vlm.trie import ROOT, Trie, split_trie, tree_size


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_onednn_gives_pytorchs_values_and_gradients():
    slow, inputs = torch.nn.Linear(6, 4), torch.randn(2, 3, 9, requires_grad=True)
    use_onednn(fast := copy.deepcopy(slow))
    outputs = [layer(inputs[..., :6]).mT.sin() for layer in (fast, slow)]
    torch.testing.assert_close(*outputs)
    gradients = [
        torch.autograd.grad(output.sum(), [inputs, *layer.parameters()])
        for output, layer in zip(outputs, (fast, slow), strict=True)
    ]
    torch.testing.assert_close(*gradients)


def test_int8_is_near_and_a_row_does_not_depend_on_its_batch():
    exact, inputs = torch.nn.Linear(64, 16), torch.randn(40, 64)
    inputs[1] *= 1000
    rough = copy.deepcopy(exact)
    use_int8(SimpleNamespace(modules=rough.modules, get_output_embeddings=lambda: None))
    assert torch.equal(rough(inputs[:1]), rough(inputs)[:1])
    assert 0 < (rough(inputs[:1]) - exact(inputs[:1])).abs().max() < 0.03


def test_long_attention_by_head_is_attention():
    parts = torch.randn(3, 2, attention.LONG, 3, 8).transpose(2, 3)
    found, _ = attention.attend(None, *parts, None, is_causal=False, scaling=0.3)
    torch.testing.assert_close(
        found, scaled_dot_product_attention(*parts, scale=0.3).transpose(1, 2)
    )


@pytest.mark.parametrize("seed", range(4))
def test_attention_in_blocks_and_passes_is_attention_under_the_whole_mask(seed):
    chance, trie = random.Random(seed), Trie()
    queries, (keys, values) = torch.randn(4, 3000, 8), torch.randn(2, 2, 3000, 8)
    memory, found = {}, []
    for _ in range(3):
        start = len(trie)
        for _ in range(12):
            branch = chance.choices(range(9), k=chance.choice([1, 3, 70]))
            trie.add(branch, chance.randrange(ROOT, len(trie)))
        new = [part[:, start : len(trie)] for part in (queries, keys, values)]
        found.append(TreeAttention(trie, start, queries, memory, memory).attend(0, *new, 0.5))
    visible = torch.eye(len(trie), dtype=torch.bool)
    for node, parent in enumerate(trie.parents):
        visible[node] |= visible[parent] & (parent != ROOT)
    whole = [part[:, : len(trie)] for part in (queries, keys, values)]
    expected = scaled_dot_product_attention(*whole, visible, scale=0.5, enable_gqa=True)
    torch.testing.assert_close(torch.cat(found), expected.transpose(0, 1))


def test_the_vocabulary_in_pieces_is_a_log_softmax(monkeypatch):
    monkeypatch.setitem(answer_spans.TOKENS_AT_ONCE, "cpu", 7)
    head, states, tokens = (
        torch.nn.Linear(4, 30),
        50 * torch.randn(2, 3, 4),
        torch.tensor([0, 29, 7]),
    )
    vocabulary = answer_spans.Vocabulary(head.requires_grad_(False))
    found = vocabulary.logits(states, tokens) - vocabulary.log_totals(states)
    torch.testing.assert_close(
        found, head(states).log_softmax(-1)[:, range(3), tokens], atol=1e-4, rtol=0
    )


def test_a_split_trie_has_each_answer_once_and_keeps_to_its_budget():
    chance = random.Random(0)
    answers = [[*chance.choices(range(6), k=chance.randrange(6)), 9] for _ in range(2000)]
    groups = split_trie(answers, 50)
    assert sorted(n for group, _ in groups for n in group) == list(range(2000))
    assert all(tree_size(answers[n][:-1] for n in group) == nodes <= 50 for group, nodes in groups)
    assert sum(nodes for _, nodes in groups) < 1.1 * tree_size(answer[:-1] for answer in answers)


@pytest.mark.parametrize("name", ["idefics3", "instructblip"])
def test_images_are_read_once_and_off_the_models_thread(
    name, task, bank, model_folder, monkeypatch
):
    readers, load = [], prefetcher.load_image
    monkeypatch.setattr(
        prefetcher, "load_image", lambda row: readers.append(threading.get_ident()) or load(row)
    )
    spec, rows = VlmSpec.find(str(model_folder(name))), read_task(task).rows
    cells, _ = fill(TeacherPass(spec, rows, ["yes", "no"]), bank)
    # Seven frames, and the drawn image that later passes are compared on.
    assert len(readers) == 8 and threading.get_ident() not in readers
    np.testing.assert_allclose(cells.read(), spec.load().score(rows, ["yes", "no"]), atol=2e-3)
    with pytest.raises(LogitbankError, match="changed after the task was read"):
        fill(TeacherPass(spec, [replace(rows[0], image_key=32 * "0")], ["no"]), bank)
