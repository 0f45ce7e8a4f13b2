"""The teachers that no student may learn from."""

from dataclasses import replace

import pytest
from projects import prepare, run, set_params, step_of

from logitbank.cache.selection import LooseCells
from logitbank.cache.store import Store, write_store
from logitbank.pipeline.report import lvlm as lvlm


def give_every_row_the_first_rows_scores(path):
    store = Store(path)
    loss = store.read(store.keys[:1] * len(store.keys), array="loss")
    names = "teacher", "fingerprint", "quantity", "accuracy", "tokens"
    about = {name: getattr(store, name) for name in names}
    write_store(path, LooseCells(store.keys, store.labels, lambda part: loss[part]), about)


@pytest.mark.parametrize("transform", ["inverse", "centred"])
def test_a_teacher_that_ignores_its_rows_teaches_no_student(project, capsys, transform):
    set_params(distill={"transform": transform})
    give_every_row_the_first_rows_scores(step_of(3).vlm_store)
    assert run("weights", "--step", 3) == run("train-student", "--step", 3) == 1
    assert capsys.readouterr().err.count("teacher of step 3, gives every row the same scores") == 2
    set_params(methods=["ft"])
    assert run("weights", "--step", 3) == 0


def test_the_control_and_a_task_of_one_answer_need_no_telling_teacher(every_method):
    give_every_row_the_first_rows_scores(step_of(3).vlm_store)
    set_params(methods=["uniform-llm", "no-llm"])
    assert run("weights", "--step", 3) == 0
    set_params(methods=["lmt++"])
    assert run("weights", "--step", 3) == 1
    prepare(3, lambda row: replace(row, answer="yes"))
    assert run("weights", "--step", 3) == 0
