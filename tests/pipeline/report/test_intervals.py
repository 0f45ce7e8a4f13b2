"""Intervals of paired differences: by hand, and in simulations of methods that are equal."""

import math

import numpy as np
import pandas as pd
import pytest

from logitbank.pipeline.report.differences import Difference, Sample, verdict

TRIALS = 400


def rows_of(sizes, task="a", name="video"):
    """A task with a group of each size, and one row to a frame."""
    groups = [f"{name} {n}" for n, size in enumerate(sizes) for _ in range(size)]
    frames = [f"{task} {n}" for n in range(len(groups))]
    return pd.DataFrame({"task": task, "group": groups, "frame": frames})


def difference(rows, *by_seed):
    return Sample(rows).difference(np.transpose(by_seed).astype(float))


def simulated_gains(chance, rows, seeds, advantage):
    """The first method leads by `advantage`, give or take 3 to 6 points from group to group."""
    groups, names = pd.factorize(rows.group)
    for _ in range(TRIALS):
        lead = advantage + chance.normal(0, chance.uniform(0.03, 0.06), len(names))[groups]
        lead = lead[:, None] + chance.normal(0, 0.005, seeds)
        # Seeds agree on most rows, so their spread hides little of the groups'.
        first, second = chance.random((2, len(rows), 1))
        yield (first < 0.6 + lead).astype(float) - (second < 0.6)


def winners(rows, seeds=3, advantage=0.0, judged_as=None):
    """The share of trials whose interval leaves out zero."""
    sample = Sample(rows if judged_as is None else judged_as)
    trials = simulated_gains(np.random.default_rng(0), rows, seeds, advantage)
    return np.mean([sample.difference(gains).is_clear for gains in trials])


def test_an_interval_from_frames_alone_is_students_t():
    # Four frames that gain 1, 1, 1 and 0: a standard error of 1/4, and t(3) = 3.182.
    rows, gains = rows_of([4]).assign(group=""), [1, 1, 1, 0]
    found = difference(rows, gains, gains)
    assert (found.mean, found.margin) == pytest.approx((0.75, 3.182 / 4), abs=1e-3)
    repeated = difference(pd.concat([rows] * 50), gains * 50, gains * 50)
    assert repeated.margin == pytest.approx(found.margin) and not found.is_clear


def test_an_interval_from_groups_alone_is_students_t():
    gains = np.repeat([1, 1, 1, 0], 50)
    found = difference(rows_of([50] * 4), gains, gains)
    assert (found.mean, found.margin) == pytest.approx((0.75, 3.182 / 4), abs=1e-3)


def test_an_interval_from_seeds_alone_is_students_t():
    # Three seeds that gain 1, 1 and 0: a standard error of 1/3, and t(2) = 4.303.
    found = difference(rows_of([1, 1]), [1, 1], [1, 1], [0, 0])
    assert (found.mean, found.margin) == pytest.approx((2 / 3, 4.303 / 3), abs=1e-3)


def test_groups_that_agree_by_luck_do_not_narrow_the_interval():
    gains = [1, 0, 0, 0] * 2
    # The frames' standard error is 0.1637, and t(7) = 2.365.
    assert difference(rows_of([4, 4]), gains, gains).margin == pytest.approx(0.387, abs=1e-3)


def test_a_group_in_two_tasks_counts_once():
    gains = np.repeat([1, 1, 1, 0] * 2, 50)
    for name, margin in [("video", 3.182 / 4), ("other", 3.182 / 4 / math.sqrt(2))]:
        rows = pd.concat([rows_of([50] * 4), rows_of([50] * 4, "b", name)])
        assert difference(rows, gains, gains).margin == pytest.approx(margin, abs=1e-3)


def test_one_seed_or_one_frame_declares_no_winner():
    for found in difference(rows_of([9] * 11), [1] * 99), difference(rows_of([1]), [1], [1]):
        assert math.isnan(found.margin) and not found.is_clear


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([100], "a is ahead (these videos only)"),
        ([100] * 4, "a is ahead (these videos only)"),
        ([900, *[10] * 20], "a is ahead (these videos only)"),
        ([100, 100, 90, 110, 120], "a is better"),
    ],
)
def test_too_few_groups_in_any_task_limit_the_verdict(sizes, expected):
    sample = Sample(pd.concat([rows_of(sizes), rows_of([1] * 200, "b", "image")]))
    assert verdict("a", "b", Difference(0.2, 0.1), sample) == expected


@pytest.mark.parametrize("seeds", [2, 3, 5])
@pytest.mark.parametrize("videos", [2, 3, 5, 10, 30])
def test_equal_methods_are_told_apart_about_one_time_in_twenty(videos, seeds):
    assert winners(rows_of([300] * videos), seeds) <= 0.07


@pytest.mark.parametrize("videos", [2, 3, 5, 10, 30])
def test_an_interval_over_frames_would_declare_false_winners(videos):
    rows = rows_of([300] * videos)
    assert winners(rows, seeds=5, judged_as=rows.assign(group="")) >= 0.12


@pytest.mark.parametrize(
    "tasks",
    [
        [rows_of([2000, 100])],
        [rows_of([1500, *[50] * 20])],
        [rows_of([30, 60, 120, 240, 480, 960])],
        [rows_of([100] * 8, task) for task in "abc"],
        [rows_of([300] * 3), rows_of([3] * 300, "b", "image")],
    ],
    ids=["one of two is large", "one of many", "all differ", "shared videos", "videos and images"],
)
def test_uneven_and_shared_groups_declare_few_false_winners(tasks):
    assert winners(pd.concat(tasks), seeds=5) <= 0.07


def test_the_interval_is_not_needlessly_wide():
    assert winners(rows_of([300] * 10), seeds=5) >= 0.02
    assert winners(rows_of([300] * 10), advantage=0.08) >= 0.9
    assert winners(rows_of([300] * 3), advantage=0.25) >= 0.9
