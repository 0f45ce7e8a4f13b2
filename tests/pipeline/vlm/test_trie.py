"""The trie that answers share."""

import random

from logitbank.pipeline.vlm.trie import split_trie, tree_size


def test_a_split_trie_has_each_answer_once_and_keeps_to_its_budget():
    chance = random.Random(0)
    answers = [[*chance.choices(range(6), k=chance.randrange(6)), 9] for _ in range(2000)]
    groups = split_trie(answers, 50)
    assert sorted(n for group, _ in groups for n in group) == list(range(2000))
    assert all(tree_size(answers[n][:-1] for n in group) == nodes <= 50 for group, nodes in groups)
    assert sum(nodes for _, nodes in groups) < 1.1 * tree_size(answer[:-1] for answer in answers)
