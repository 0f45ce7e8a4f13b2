"""Reading a task's images on several cores."""

from unittest import mock

import pytest
from helpers import list_unlabelled

from logitbank.pipeline.data.images import cores
from logitbank.pipeline.data.images.stills import read_image
from logitbank.pipeline.data.task import read_task, scan_task


@pytest.fixture
def decoding(monkeypatch):
    monkeypatch.setattr(cores, "_cores", lambda: 4)
    with mock.patch("logitbank.pipeline.data.task.read_image", wraps=read_image) as counted:
        yield counted


@pytest.mark.usefixtures("decoding")
def test_the_rows_and_the_problems_are_those_of_one_core(task, monkeypatch):
    list_unlabelled(task)
    damaged, missing, *_ = sorted(task.glob("images/train-*"))
    damaged.write_text("no image")
    missing.unlink()
    found = scan_task(task)
    monkeypatch.setattr(cores, "_cores", lambda: 1)
    assert found == scan_task(task) and found.rows and found.unlabelled
    assert len({problem.message for problem in found.problems}) == 2


def test_an_image_is_decoded_once_and_then_remembered(task, bank, decoding, monkeypatch):
    monkeypatch.setattr("logitbank.cache.digests.SETTLED_NS", -(10**9))
    first = read_task(task, bank)
    assert read_task(task, bank) == first
    assert decoding.call_count == len({row.image for row in first.with_unlabelled})
