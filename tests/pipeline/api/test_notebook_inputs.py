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


def test_answers_may_be_an_array_and_a_teacher_a_store(rows):
    table = import_scores(rows, np.array([0, 1]), [[1, 2], [3, 4]], "table.zarr")
    store = cache_llm(rows, np.array(["0", "1"]), table, "s.zarr")
    assert store.read([rows[1].key], ["1"]).tolist() == [[4]]


def test_a_wrong_argument_gets_a_message(task, rows):
    row = {"image": rows[0].path, "question": "Is it?", "answer": "yes"}
    calls = {
        "at least one row": lambda: cache_llm(read_task(task), ["yes"], print, "s.zarr"),
        "subclass of `Method`": lambda: Trainer(dict),
        "An image is a float": lambda: make_task([row | {"image": np.nan}], "t"),
        "one piece of text": lambda: make_task([row | {"answer": ["yes", "no"]}], "t"),
    }
    for cause, call in calls.items():
        with pytest.raises(LogitbankError, match=cause):
            call()
