"""The distance of an image from a task's, against the textbook's formula."""

import json

import numpy as np
import pytest
from scipy.spatial.distance import mahalanobis

from logitbank.pipeline.portable.known_images import KnownImages


def points(count, seed, width=24):
    return 3 + np.random.default_rng(seed).normal(size=(count, width)) * np.geomspace(1, 0.1, width)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize(("count", "directions"), [(6, 0), (35, 3), (500, 12)])
def test_it_is_the_mahalanobis_distance_with_the_minor_variances_averaged(count, directions):
    own, others = points(count, 0), points(5, 1)
    variances, axes = np.linalg.eigh(np.cov(unit(own).T, bias=True))
    variances[: 24 - directions] = variances[: 24 - directions].mean()
    inverse = axes / variances @ axes.T
    expected = [mahalanobis(one, unit(own).mean(0), inverse) / 24**0.5 for one in unit(others)]
    known = KnownImages.of(own)
    assert len(known.directions) == directions
    np.testing.assert_allclose(known.distances(others), expected)
    stored = KnownImages.from_record(json.loads(json.dumps(known.record)))
    np.testing.assert_allclose(stored.distances(others), expected, rtol=0.01)


def test_equal_images_are_near_themselves_and_far_from_any_other():
    same = np.tile(points(1, 0), (30, 1))
    known = KnownImages.from_record(KnownImages.of(same).record)
    near, far, blank = known.distances(np.vstack([same[:1], points(1, 1), np.zeros(24)]))
    assert near < known.limit < far < blank
