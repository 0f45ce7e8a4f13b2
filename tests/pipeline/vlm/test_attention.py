"""Each fast attention beside its obvious twin."""

import random

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from logitbank.pipeline.vlm import decoder
from logitbank.pipeline.vlm.trie import ROOT, Trie
from logitbank.pipeline.vlm.trie_pass import Layout, TreeAttention


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_long_attention_by_head_is_attention():
    parts = torch.randn(3, 2, decoder.LONG, 3, 8).transpose(2, 3)
    found, _ = decoder.attend(None, *parts, None, is_causal=False, scaling=0.3)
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
        new = [part[:, start : len(trie)].transpose(0, 1) for part in (queries, keys, values)]
        tree = TreeAttention(Layout.of(trie, start, queries), memory, memory)
        found.append(tree.attend(0, *new, 0.5))
    visible = torch.eye(len(trie), dtype=torch.bool)
    for node, parent in enumerate(trie.parents):
        visible[node] |= visible[parent] & (parent != ROOT)
    whole = [part[:, : len(trie)] for part in (queries, keys, values)]
    expected = scaled_dot_product_attention(*whole, visible, scale=0.5, enable_gqa=True)
    torch.testing.assert_close(torch.cat(found), expected.transpose(0, 1))
