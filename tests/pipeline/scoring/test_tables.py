"""Logits that were made elsewhere are joined by name, and never by position."""

import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import contents, true_scores, write_csv
from projects import run

from logitbank.pipeline.api import LogitbankError, Store, cache_llm, import_scores, read_task


@pytest.fixture
def table(task):
    found = read_task(task)
    rows, answers = found.split("train"), found.answers()
    logits = true_scores(rows, answers) - 16
    records = [
        {"image": row.image, "question": row.question, **dict(zip(answers, own, strict=True))}
        for row, own in zip(rows, logits.tolist(), strict=True)
    ]
    return rows, answers, logits, records


def imported(task, records):
    write_csv(Path("logits.csv"), records)
    return run("import-scores", task, "logits.csv", "--out", "s.zarr")


def test_a_table_and_an_array_give_the_same_store_in_any_order(task, table):
    rows, answers, logits, records = table
    shuffled = [dict(reversed(own.items())) for own in random.Random(0).sample(records, len(rows))]
    assert imported(task, shuffled) == 0
    store = Store("s.zarr")
    assert np.array_equal(store.read([row.key for row in rows], answers), logits)
    best = [answers[n] for n in logits.argmax(1)]
    assert store.accuracy == np.mean([a == row.answer for a, row in zip(best, rows, strict=True)])
    import_scores(rows, answers, torch.tensor(logits, requires_grad=True), "logits.zarr")
    assert contents(Path("logits.zarr")) == contents(Path("s.zarr"))
    assert import_scores(rows, answers, logits + 1, "s.zarr").fingerprint != store.fingerprint


@pytest.mark.parametrize("form", ["semicolons", "xlsx", "parquet", "names and notes"])
def test_a_table_as_people_save_it(task, table, form):
    rows, answers, logits, records = table
    frame, file = pd.DataFrame(records), "logits.csv"
    if form == "semicolons":
        frame.to_csv(file, sep=";", decimal=",", encoding="utf-8-sig")
    elif form == "names and notes":
        frame = frame.assign(image=frame.image.map(lambda path: Path(path).name), frame=7, note="x")
        frame.rename(columns=lambda name: name.upper().replace(" ", "_")).to_csv(file)
    else:
        getattr(frame, {"xlsx": "to_excel", "parquet": "to_parquet"}[form])(file := f"l.{form}")
    assert run("import-scores", task, file, "--out", "s.zarr") == 0
    assert Store("s.zarr").labels == answers
    assert np.array_equal(Store("s.zarr").read([row.key for row in rows]), logits)


def test_a_column_for_another_tasks_answer_is_kept(task, table, capsys):
    assert imported(task, [own | {"Spleen": -1.5} for own in table[-1]]) == 0
    assert "spleen" in Store("s.zarr").labels and "spleen" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"image": "nowhere.png"}, "line 2: the task has no image named nowhere.png"),
        ({"question": "Why?"}, "no question 'Why?'"),
        ({"kidney": ""}, "the logit of 'kidney' is ''"),
        ({"kidney": "-inf"}, "Give a finite one"),
        ({"kidney": 99}, "two sets of logits"),
    ],
)
def test_a_faulty_row_is_named(task, table, capsys, change, cause):
    records = table[-1]
    assert imported(task, [records[0] | change, *records]) == 1
    assert cause in capsys.readouterr().err and not Path("s.zarr").exists()


def test_an_array_of_another_shape_is_refused(table):
    rows, answers, logits, _ = table
    with pytest.raises(LogitbankError, match="one logit for each pair"):
        import_scores(rows, answers, logits.T, "s.zarr")


def test_a_store_teaches_the_answers_that_it_has(table):
    rows, answers, logits, _ = table
    import_scores(rows, answers[:3], logits[:, :3], "table.zarr")
    store = cache_llm(rows[:5], answers, "table.zarr", "s.zarr")
    assert np.array_equal(store.read([row.key for row in rows[:5]], answers[:3]), logits[:5, :3])


def test_probabilities_are_refused_and_their_logarithms_are_not(task):
    rows = read_task(task).rows[:2]
    chances = np.array([[0.7, 0.3], [0.01, 0.99]])
    with pytest.raises(LogitbankError, match="these are probabilities"):
        import_scores(rows, ["no", "yes"], chances, "s.zarr")
    store = import_scores(rows, ["no", "yes"], np.log(chances), "s.zarr")
    assert np.exp(store.read([row.key for row in rows])) == pytest.approx(chances)


@pytest.mark.parametrize(
    "chances",
    [[[0.31, 0.002], [0.004, 0.27]], [[1, 0], [0, 1]], [[70, 30], [0.5, 99.5]], [[1, 0.9]] * 2],
    ids=["sigmoid", "one-hot", "percent", "several right"],
)
def test_what_may_be_probabilities_is_read_only_as_the_user_says(task, capsys, chances):
    rows = read_task(task).split("train")
    rows = [next(row for row in rows if row.answer == answer) for answer in ("no", "yes")]
    keys, chances = [row.key for row in rows], np.array(chances, np.float32)
    records = [
        {"image": row.image, "question": row.question, "no": no, "yes": yes, "seconds": 12.5}
        for row, (no, yes) in zip(rows, chances.tolist(), strict=True)
    ]
    assert imported(task, records) == 1 and not Path("s.zarr").exists()
    assert "`--values probabilities` or `--values logits`" in capsys.readouterr().err
    command = "import-scores", task, "logits.csv", "--out", "s.zarr", "--values"
    assert run(*command, "logits") == 0
    assert np.array_equal(Store("s.zarr").read(keys, ["no", "yes"]), chances)
    assert run(*command, "probabilities") == 0
    taught = torch.from_numpy(Store("s.zarr").read(keys, ["no", "yes"])).softmax(1).numpy()
    assert taught == pytest.approx(chances / chances.sum(1, keepdims=True), abs=1e-6)


def test_logarithms_are_not_taken_twice(task, table, capsys):
    write_csv(Path("l.csv"), table[-1])
    assert run("import-scores", task, "l.csv", "--out", "s.zarr", "--values", "probabilities") == 1
    assert "no probability is negative" in capsys.readouterr().err


def test_python_says_what_the_values_are_too(task):
    rows, chances = read_task(task).rows[:1], [[0.31, 0.002]]
    with pytest.raises(LogitbankError, match="between 0 and 1"):
        import_scores(rows, ["no", "yes"], chances, "s.zarr")
    with pytest.raises(LogitbankError, match="and not 'chances'"):
        import_scores(rows, ["no", "yes"], chances, "s.zarr", values="chances")
    store = import_scores(rows, ["no", "yes"], chances, "s.zarr", values="probabilities")
    assert store.read([rows[0].key]) == pytest.approx(np.log(chances))
