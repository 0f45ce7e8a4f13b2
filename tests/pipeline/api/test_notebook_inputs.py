"""What a notebook hands to the API: DataFrames, arrays, and answers in its own spelling."""

import numpy as np
import pandas as pd
import pytest

from logitbank.pipeline.api import (
    LogitbankError,
    Trainer,
    WithLogits,
    cache_llm,
    import_scores,
    make_task,
    read_task,
)


@pytest.fixture
def rows(task):
    return read_task(task).split("train")[:2]


def test_a_dataframes_columns_are_joined_by_name(rows):
    frame, keys = pd.DataFrame({"No": [1, 2], "yes": [3, 4]}), [row.key for row in rows]
    for logits in (frame, pd.DataFrame([[3, 1], [4, 2]])):
        store = import_scores(rows, ["yes", "no"], logits, "s.zarr")
        assert store.read(keys, ["yes", "no"]).tolist() == [[3, 1], [4, 2]]
    with pytest.raises(LogitbankError, match="no column named 'left'"):
        import_scores(rows, ["yes", "left"], frame, "s.zarr")
