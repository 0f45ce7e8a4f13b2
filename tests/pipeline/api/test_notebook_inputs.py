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


def test_a_loop_finds_a_classifiers_answers_in_any_spelling(rows):
    def classifier(images, questions):
        return np.array([[1, 2]] * len(images))

    classifier.answers = ["Tissue_Manipulation", "Idle"]
    table = import_scores(rows, classifier.answers, [[3, 4]] * 2, "table.zarr")
    for answers in (["idle", "tissue manipulation"], np.array(classifier.answers[::-1])):
        store = cache_llm(rows, list(answers), classifier, "s.zarr")
        _, first, second = WithLogits("ab", rows, store, table, answers=answers)[0]
        assert (first.tolist(), second.tolist()) == ([2, 1], [4, 3])
