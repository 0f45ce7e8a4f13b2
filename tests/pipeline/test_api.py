"""The Python API."""

import shutil

import pytest

from logitbank.pipeline import api
from logitbank.pipeline.data.task import OVERLAP_NOTE


def test_read_task_refuses_overlap_until_it_is_declared(task):
    assert not api.read_task(task).split_record.overlap
    shutil.copy(task / "images/train-000.png", task / "images/test-000.png")
    with pytest.raises(api.LogitbankError, match="1 test image is also in train"):
        api.read_task(task)
    (task / OVERLAP_NOTE).touch()
    assert api.read_task(task).split_record.overlap == ["1 test image is also in train"]
