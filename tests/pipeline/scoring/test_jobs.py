"""Cutting a teacher's pass into jobs that fit."""

import numpy as np
import pytest
import torch
from helpers import (
    made_up_rows,
    true_scores,
)

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import by_frame
from logitbank.pipeline.scoring.jobs import HalvingTeacher, whole_frames
from logitbank.pipeline.teachers.base import Teacher

ROWS, LABELS = made_up_rows(range(6)), ["a", "b", "c"]


@pytest.mark.parametrize("room", [7, 2, 1])
def test_out_of_gpu_memory_the_call_halves_and_stays_halved(room):
    failures = []

    class Cramped(Teacher):
        def score(self, rows, answers):
            if len(rows) * len(answers) > room:
                failures.append(len(rows))
                raise torch.OutOfMemoryError
            return true_scores(rows, answers)

    halving = HalvingTeacher(Cramped())
    np.testing.assert_array_equal(halving.score(ROWS, LABELS), true_scores(ROWS, LABELS))
    failures.clear()
    halving.score(ROWS, LABELS)
    assert not failures
    room = 0
    with pytest.raises(LogitbankError, match="too little memory"):
        halving.score(ROWS, LABELS)


def test_jobs_keep_frames_whole():
    rows = made_up_rows(range(40), questions=3)
    jobs = list(whole_frames(rows[::2] + rows[1::2], size=4, frame_rows=32))
    assert [len(frame) for job in jobs for frame in by_frame(job)] == [3] * 40
