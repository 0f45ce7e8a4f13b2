"""Answers as a padded batch, for the scorers that use no trie."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from logitbank.pipeline.vlm.trie import Tokens

PADDING = -100


def padded(answers: Sequence[Tokens], device: torch.device) -> Tensor:
    tokens = [torch.tensor(answer) for answer in answers]
    return pad_sequence(tokens, batch_first=True, padding_value=PADDING).to(device)


def summed(losses: Tensor, real: Tensor) -> Tensor:
    """Each answer's loss, from those of the tokens that `real` marks in the batch."""
    return losses.new_zeros(real.shape).masked_scatter(real, losses).sum(1)
