"""The order of a question's words as fixed vectors, for models that otherwise sum the words."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from logitbank.pipeline.students.words import BUCKETS

ORDER_WIDTH = 128
# A word's code at the next place is this many rows further on.
PLACE_STRIDE = 1013
HASH_PRIME = 2**31 - 1


class Codes(NamedTuple):
    first: Tensor  # buckets × ORDER_WIDTH of ±1, and zeros for the padding
    second: Tensor  # the same, for the later word of a pair
    multipliers: Tensor  # whole numbers to hash with


@cache
def _codes(device: torch.device) -> Codes:
    # NumPy promises never to change this generator, so checkpoints need not hold what it draws.
    chance = np.random.RandomState(1)
    signs = chance.choice([-1.0, 1.0], (2, BUCKETS, ORDER_WIDTH)).astype(np.float32)
    signs[:, 0] = 0
    drawn = *signs, chance.randint(1, HASH_PRIME, BUCKETS, dtype=np.int64)
    # Made outside inference mode, as training may take the same tensors from the cache.
    with torch.inference_mode(False):
        return Codes(*(torch.tensor(values, device=device) for values in drawn))


def placed_words(words: Tensor, chosen: Tensor) -> Tensor:
    """Rows × ORDER_WIDTH: the sum of a code for each chosen word at its place among the chosen.

    Both arguments are rows × words. Each entry has a variance of 1, or is 0 where fewer than two
    words are chosen, as those have no order.
    """
    count = chosen.sum(1, keepdim=True)
    entries = 1 + (words + PLACE_STRIDE * chosen.long().cumsum(1)) % (BUCKETS - 1)
    summed = embedding_bag(entries * chosen, _codes(words.device).first, mode="sum")
    return summed * (count > 1) / count.clamp(min=1).sqrt()


def word_pairs(words: Tensor) -> Tensor:
    """A unit vector for each row: which words come before which, weighted by 1 / their distance.

    Questions that share a phrase get similar vectors, wherever the phrase stands in them.
    """
    codes, places = _codes(words.device), torch.arange(words.shape[1], device=words.device)
    distances = places[:, None] - places
    nearness = (1 / distances.clamp(min=1)).tril(-1)
    return normalize((nearness @ codes.first[words] * codes.second[words]).sum(1))


def whole_sequence(words: Tensor) -> Tensor:
    """A unit vector for each row, from a hash of all its words in their order.

    Two words that change places alter it as much in a long question as in a short one.
    """
    multipliers = _codes(words.device).multipliers
    places = torch.arange(words.shape[1], device=words.device) % BUCKETS
    hashes = (words * multipliers[places]).sum(1, keepdim=True) % HASH_PRIME
    bits = hashes * multipliers[:ORDER_WIDTH] % HASH_PRIME % 2
    return (2.0 * bits - 1) / math.sqrt(ORDER_WIDTH)
