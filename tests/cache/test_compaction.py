"""A partition stays quick as it grows, and gives the same cells."""

import os
import random
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
from helpers import flip_bit, interrupted_after

from logitbank.cache import digests, partition
from logitbank.cache.bank import Bank
from logitbank.cache.errors import DamageError
from logitbank.cache.keys import digest
from logitbank.stages.bank.verification import problems

TEACHER, KEYS = digest("teacher"), [digest(n) for n in range(12)]


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(partition, "WORTH_MERGING", 3)


def scattered(bank, seed=0):
    """Shards that overlap and disagree, in runs of one origin and labels."""
    chance, own = random.Random(seed), bank.partition(TEACHER)
    for n in range(12):
        labels, keys = ["ab", "bc", "ab"][n // 4], chance.sample(KEYS, 3)
        own.add(keys, labels, np.full((3, 2), n, np.float32), f"origin {n // 6}", 1.0)
    return own


def cells(own):
    return own.select(KEYS, "abc").known(np.arange(len(KEYS))).values


@pytest.mark.parametrize("seed", range(3))
def test_merging_keeps_each_cell_its_origin_and_the_time(bank, seed):
    own = scattered(bank, seed)

    def origins():
        return {(shard.origin, key) for shard in own.shards() for key in shard.keys}

    before, met = cells(own), origins()
    bank.compact(own)
    np.testing.assert_array_equal(cells(own), before)
    assert [shard.seconds for shard in own.shards()] == [4, 2, 2, 4] and origins() == met
    assert not list(problems(bank.root))


def test_an_interruption_anywhere_loses_no_cell():
    for changes in range(0, 25, 3):
        bank = Bank(f"bank-{changes}")
        before = cells(own := scattered(bank))
        with suppress(KeyboardInterrupt), interrupted_after(changes):
            bank.compact(own)
        assert not list(problems(bank.root))
        np.testing.assert_array_equal(cells(own), before)
    assert len(own.shards()) == 4


def test_shards_that_another_process_may_be_reading_stay(bank):
    own, other = scattered(bank), Bank(bank.root)
    other.partition(TEACHER)
    bank.compact(own)
    assert len(own.shards()) == 12
    del other
    bank.compact(own, since=7)
    assert len(own.shards()) == 8


def test_an_opening_hashes_nothing_that_is_unchanged(bank, monkeypatch):
    monkeypatch.setattr(digests, "SETTLED_NS", 0)
    scattered(bank).shards()
    with mock.patch("hashlib.file_digest", side_effect=AssertionError):
        assert Bank(bank.root).partition(TEACHER).select(KEYS, "ab").misses()


def test_damage_that_leaves_the_dates_is_found_when_the_values_are_read(bank, monkeypatch):
    monkeypatch.setattr(digests, "SETTLED_NS", 0)
    shard = scattered(bank).shards()[0]
    before, stat = shard.path.stat(), os.stat
    flip_bit(shard.path, 1 - (shard.keys.nbytes + 2) / before.st_size)
    with monkeypatch.context() as rotting:
        rotting.setattr(os, "stat", lambda p, **k: before if p == shard.path else stat(p, **k))
        assert [shard.path.name in str(problem) for problem in problems(bank.root)] == [True]
        with pytest.raises(DamageError, match=shard.path.name):
            cells(Bank(bank.root).partition(TEACHER))
    assert len(Bank(bank.root).partition(TEACHER).shards()) == 11


def test_discarding_writes_the_manifest_once(bank):
    own = scattered(bank)
    before = cells(own)
    with mock.patch.object(partition, "write_sealed", wraps=partition.write_sealed) as writing:
        own.discard(lambda shard: np.isin(shard.keys.astype(str), KEYS[:5]))
    before[:5] = np.nan
    np.testing.assert_array_equal(cells(own), before)
    assert writing.call_count == 1
