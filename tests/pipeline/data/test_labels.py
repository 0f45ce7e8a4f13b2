"""The file that `--labels` names gives the answers that it lists, or a refusal."""

from pathlib import Path

import pytest

from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.text import read_labels

ANSWERS = {"no", "yes", "left, top"}


def read(name, text, answers=ANSWERS):
    Path(name).write_text(text, "utf-8-sig")
    return read_labels(Path(name), answers)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "No\r\n\r\nleft, top \r\n"),
        ("a.json", '[\n  "No",\n  "left, top"\n]\n'),
        ("a.txt", '["No", "left, top"]'),
        ("a.csv", 'No\n"left,\ntop"'),
        ("a.txt", "No\nleft,\N{NO-BREAK SPACE}top"),
        ("a.jsonl", '"No"\n"left, top"\n'),
        ("a.csv", 'No,\n"left, top",\n,\n'),
    ],
)
def test_a_list_is_read_in_its_own_spelling(name, text):
    assert read(name, text) == read(name, text, None) == ["No", "left, top"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", '{"0": "no", "1": "yes"}', "is JSON, but not a list of answers"),
        ("a.json", '[{"name": "no"}]', "is JSON, but not a list of answers"),
        ("a.txt", "['no', 'yes']", "is not JSON"),
        ("a.csv", "0,no\n1,yes", "several cells in a line"),
        ("a.csv", "Answer\nno\nyes", "starts with the header 'Answer'"),
        ("a.yaml", "- no\n- yes", "none of its labels is an answer of the task"),
        ("a.txt", "0 no\n1 yes", "none of its labels is an answer of the task"),
        ("a.txt", "no, yes", "none of its labels is an answer of the task"),
    ],
)
def test_any_other_shape_is_refused(name, text, cause):
    with pytest.raises(LogitbankError, match=cause):
        read(name, text)


def test_labels_that_the_task_lacks_are_kept_and_named(caplog):
    assert read("a.txt", "[unk]\nyes") == ["[unk]", "yes"]
    assert "1 label that no row has as its answer: ['[unk]']" in caplog.text
