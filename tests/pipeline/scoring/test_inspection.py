"""Telling a teacher that has nothing to teach."""

import numpy as np
import pytest

from logitbank.pipeline.report import lvlm as lvlm
from logitbank.pipeline.scoring.inspection import teacher_fault


@pytest.mark.parametrize(
    ("loss", "fault"),
    [
        ([[1, 2, 3], [1, 2, 3]], "every row the same"),
        ([[1, 2, 3], [1.0001, 2, 2.9999]], "every row the same"),
        ([[1, 2, 3], [5, 6, 7]], "every row the same"),
        ([[1, 1, 1], [4, 4, 4]], "all answers equally"),
        ([[1, 2, 3], [1, 2, 3], [1, 2, 3.01]], None),
        ([[1, 1, 1], [1, 2, 3]], None),
        ([[1, 2, np.inf], [1, 2, np.inf]], "every row the same"),
        ([[1, 2, np.inf], [1, np.inf, 2]], None),
        ([[1, 2, 3]], None),
        ([[1], [1]], None),
    ],
)
def test_which_scores_teach_nothing(loss, fault):
    found = teacher_fault([np.float32(loss)])
    assert found == teacher_fault(np.float32([row]) for row in loss)
    assert fault in found if fault else found is None
