"""Frozen features."""

import fcntl
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import DAMAGE, flip_bit

from logitbank.cache.bank import Bank
from logitbank.cache.errors import DamageError, LogitbankError
from logitbank.cache.features import Features
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.scoring.publish import cache_features
from logitbank.pipeline.teachers.encoders import EncoderSpec

OUT = Path("features.h5")


@pytest.fixture
def cache(task, model_folder, bank):
    spec = EncoderSpec.find(str(model_folder("resnet")), 5)
    return lambda bank=bank: cache_features(spec, read_task(task).rows, OUT, bank).scored


def test_features_are_reused_from_the_bank_or_from_the_file(cache):
    assert cache() == 7
    first = OUT.read_bytes()
    assert cache(Bank("empty")) == 0
    OUT.unlink()
    assert cache() == 0 and OUT.read_bytes() == first


def test_features_open_where_a_file_cannot_be_locked(cache):
    cache()
    with OUT.open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(OSError, match="lock"):
            h5py.File(OUT)
        assert len(Features(OUT).read(Features(OUT).keys)) == 7


def test_single_images_are_read_as_hdf5_reads_them(cache):
    cache()
    features = Features(OUT)
    with h5py.File(OUT) as file:
        expected = file["patches"][:][[5, 0, 5]]
    np.testing.assert_array_equal(features.read([features.keys[n] for n in (5, 0, 5)]), expected)


def test_damage_anywhere_is_found_and_mended(cache):
    cache()
    whole = OUT.read_bytes()
    flips = [lambda path, n=n: flip_bit(path, n / len(whole)) for n in (0, 30, 200, 513, 600, 3000)]
    for damage in [*DAMAGE.values(), *flips]:
        damage(OUT)
        with pytest.raises(DamageError, match=OUT.name):
            Features(OUT)
        assert cache() == 0 and OUT.read_bytes() == whole


def test_out_never_replaces_another_hdf5_file(cache):
    with h5py.File(OUT, "w") as file:
        file["visual_features"] = np.ones(3)
    with pytest.raises(LogitbankError, match="not a features file"):
        cache()
