"""`lmt-rehearse`: what it keeps, what it asks its past students, and what that saves."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from projects import model, run_of
from streams import accuracy_on, made_up_task, run_on

from logitbank.cache.features import Features
from logitbank.pipeline.methods import LmtRehearse
from logitbank.pipeline.settings import POOLING
from logitbank.pipeline.students.factory import load_student, logits_of

SMALL = POOLING.model_copy(update={"width": 16, "dropout": 0})


def learn(tasks, bank, method):
    student = None
    for task in tasks:
        run = run_on(task, bank, method, student, student=SMALL, epochs=60, rate=0.02)
        student = run.finished(bank)
    return student


def test_it_keeps_an_old_task_that_the_new_tasks_questions_alone_do_not(bank):
    tasks = [made_up_task(0), made_up_task(1)]
    rehearsed, plain = (learn(tasks, bank, name) for name in ("rehearse-no-llm", "no-llm"))
    assert min(accuracy_on(task, rehearsed) for task in tasks) >= 0.85
    assert accuracy_on(tasks[0], plain) < 0.75


def test_every_past_student_is_read_from_its_store_beside_the_teachers_of_lmt(every_method):
    found = run_of("lmt-rehearse")
    assert list(found.rehearsals) == [1, 2] and len(found.teachers) == 3 and found.alpha == 0.8
    for step, rehearsal in found.rehearsals.items():
        assert {row.image_key for row in rehearsal.rows} == {row.image_key for row in found.rows}
        student = load_student(model("lmt-rehearse", step))
        live = logits_of(student, rehearsal.rows, Features(found.features[0]))
        np.testing.assert_allclose(rehearsal.targets.logits, live, atol=1e-3)


def test_its_controls_differ_only_in_the_frozen_teacher(every_method):
    real, flat, none = (run_of(n, 2) for n in ("lmt-rehearse", *LmtRehearse.controls))
    assert np.array_equal(real.teachers[-1][0], flat.teachers[-1][0])
    assert np.ptp(flat.teachers[-1][1].logits) == 0 < np.ptp(real.teachers[-1][1].logits)
    assert len(none.teachers) == 1 and none.teachers[0][0] == pytest.approx(0.2)
    assert real.rehearsals[1].rows == flat.rehearsals[1].rows == none.rehearsals[1].rows


def test_a_rare_question_is_not_kept_and_the_new_tasks_take_its_share(bank):
    rows, file = made_up_task(0)
    rows = [replace(r, question=f"case {n}") if n < 10 else r for n, r in enumerate(rows)]
    first = run_on((rows, file), bank, "rehearse-no-llm", student=SMALL, epochs=1).finished(bank)
    assert first.state_value("tasks") == [{"rows": 40, "questions": {"Is tool 0 there?": 30}}]
    asked = LmtRehearse.rehearsal(
        made_up_task(1)[0], first, SimpleNamespace(questions_per_image=50)
    )
    counts = Counter(row.question for row in asked)
    assert counts.keys() == {"Is tool 0 there?", "Is tool 1 there?"}
    assert counts["Is tool 1 there?"] / len(asked) == pytest.approx(0.25, abs=0.04)
