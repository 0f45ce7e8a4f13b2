"""The learning-rate schedules, against values worked out by hand."""

import pytest

from logitbank.pipeline.training.loop import constant, cosine, warm_cosine


def test_constant():
    assert [constant(step, 2, 3) for step in range(6)] == [1] * 6


def test_cosine_falls_once_an_epoch():
    # cos 60° is 1/2, and cos 120° is -1/2.
    expected = [1, 1, 0.75, 0.75, 0.25, 0.25]
    assert [cosine(step, 2, 3) for step in range(6)] == pytest.approx(expected)


def test_warm_cosine_rises_over_a_hundredth_of_the_steps_and_falls_with_each():
    # Of 300 steps, 3 warm up. In those, the cosine has fallen by about 0.0001 at most.
    expected = {0: 1 / 3, 1: 2 / 3, 2: 1, 100: 0.75, 150: 0.5, 200: 0.25, 299: 0}
    found = {step: warm_cosine(step, 100, 3) for step in expected}
    assert found == pytest.approx(expected, abs=2e-4)


def test_a_short_run_has_no_warm_up():
    assert [warm_cosine(step, 1, 3) for step in range(3)] == pytest.approx([1, 0.75, 0.25])
