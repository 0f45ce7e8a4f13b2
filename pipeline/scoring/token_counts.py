"""How many tokens each answer's V sums over. They are banked as one row of cells."""

from collections.abc import Mapping, Sequence

import numpy as np

from logitbank.cache.bank import Bank
from logitbank.cache.keys import digest
from logitbank.pipeline.teachers.vlm import VlmSpec

KEY = digest("token counts")


def token_counts(spec: VlmSpec, labels: Sequence[str], bank: Bank) -> dict[str, int]:
    """A new answer is tokenized here, so an unusable one is found before any weight is loaded."""
    fingerprint = digest(spec.recipe)
    partition = bank.partition(fingerprint)
    for miss in partition.select([KEY], labels).misses():
        tokenization = spec.tokenization()
        keep_counts({a: len(tokenization.answer_tokens(a)) for a in miss.labels}, fingerprint, bank)
    return dict(zip(labels, map(int, partition.select([KEY], labels).read()[0]), strict=True))


def keep_counts(counts: Mapping[str, int], fingerprint: str, bank: Bank) -> None:
    partition = bank.partition(fingerprint)
    if partition.select([KEY], list(counts)).misses():
        partition.add([KEY], list(counts), np.array([list(counts.values())], np.float32), origin="")
