"""The loss of an answer's tokens."""

import pytest
import torch

from logitbank.pipeline.vlm import answer_spans


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_vocabulary_in_pieces_is_a_log_softmax(monkeypatch):
    monkeypatch.setitem(answer_spans.TOKENS_AT_ONCE, "cpu", 7)
    head, states, tokens = (
        torch.nn.Linear(4, 30),
        50 * torch.randn(2, 3, 4),
        torch.tensor([0, 29, 7]),
    )
    vocabulary = answer_spans.Vocabulary(head.requires_grad_(False))
    found = -vocabulary.losses(states, tokens)
    torch.testing.assert_close(
        found, head(states).log_softmax(-1)[:, range(3), tokens], atol=1e-4, rtol=0
    )
