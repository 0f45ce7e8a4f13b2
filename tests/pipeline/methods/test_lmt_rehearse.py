"""`lmt-rehearse`: what it keeps, what it asks its past students, and what that saves."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import files_in, list_unlabelled
from projects import REHEARSING, model, run, run_of, run_stages, set_params, state_of, step_of
from streams import accuracy_on, made_up_task, run_on

from logitbank.cache.features import Features, write_features
from logitbank.cache.selection import LooseCells
from logitbank.cache.store import Store
from logitbank.pipeline.methods import LmtRehearse
from logitbank.pipeline.settings import POOLING
from logitbank.pipeline.students import prototypes
from logitbank.pipeline.students.factory import load_student
from logitbank.pipeline.students.prototypes import assigned_prototypes, prototype_rows
from logitbank.pipeline.training.dataset import StepDataset

SMALL = POOLING.model_copy(update={"width": 16, "dropout": 0})


def next_run(task, bank, parent=None, method="rehearse-no-llm", epochs=1):
    return run_on(task, bank, method, parent, student=SMALL, epochs=epochs, rate=0.02)


def moved(task, factor, shift):
    """The task, with images that are unlike those of the other tasks."""
    rows, features = task[0], Features(task[1])
    values = factor * features.read(features.keys)[:, None] + np.float32(shift)
    cells = LooseCells(features.keys, ["patches"], values.__getitem__)
    file = Path(f"moved-{task[1]}")
    write_features(file, cells, features.encoder, features.fingerprint)
    return rows, file


def test_it_keeps_a_task_with_other_images_and_the_same_question_where_lmt_does_not(bank):
    old = moved(made_up_task(0), 1, [2, 2, -2, -2])
    rows, file = moved(made_up_task(1), 1, [-2, -2, 2, 2])
    new, found = ([replace(row, question=old[0][0].question) for row in rows], file), {}
    for method in ("rehearse-no-llm", "no-llm"):
        first = next_run(old, bank, None, method, 60).finished(bank)
        second = next_run(new, bank, first, method, 60).finished(bank)
        found[method] = [accuracy_on(task, second) for task in (old, new)]
    assert min(found["rehearse-no-llm"]) >= 0.8 and found["no-llm"][0] < 0.7


def test_the_past_student_is_asked_about_the_restyled_images_that_are_trained_on(bank):
    old, new = made_up_task(0), moved(made_up_task(1), 3, 5)
    first = next_run(old, bank).finished(bank)
    groups = [[row.image_key for row in rows] for rows in prototype_rows(old[0], 5)]
    olds = [Features(old[1]).read(images) for images in groups]
    spread = np.concatenate([some - some.mean(0) for some in olds]).std((0, 1))
    second = next_run(new, bank, first)
    news = Features(new[1]).read(keys := Features(new[1]).keys)
    deviations = (news - news.mean(0)) / (news - news.mean(0)).std((0, 1))
    assigned = second.rehearsals[1].restyling.prototype_of
    wanted = np.stack([olds[assigned[key]].mean(0) for key in keys]) + 0.6 * spread * deviations
    student = load_student(first)
    (batch,) = StepDataset(second, student).rehearsal_batches(30)
    distances = np.abs(batch.patches.cpu().numpy()[:, None] - wanted).max((2, 3))
    assert distances.min(1).max() < 1e-4 and len(set(distances.argmin(1))) > 10
    assert set(batch.questions) == {"Is tool 0 there?"}
    live = student(batch.patches, batch.questions)
    torch.testing.assert_close(batch.logits, live, atol=1e-3, rtol=0)


def test_other_new_images_restyle_each_image_otherwise_so_no_old_logit_is_reused(bank):
    first, (rows, file) = next_run(made_up_task(0), bank).finished(bank), made_up_task(1)
    fingerprints = set()
    for some in (rows, rows[:-1], rows[::-1]):
        next_run((some, file), bank, first)
        fingerprints.add(Store(Path("past/rehearsal.zarr")).fingerprint)
    assert len(fingerprints) == 2


def test_answers_divide_the_images_into_prototypes_that_are_never_too_small(monkeypatch):
    frames = made_up_task(0)[0]
    places = 4 * ["rare"] + 12 * ["top"] + 24 * ["left"]
    rows = [replace(r, question="Where?", answer=a) for r, a in zip(frames, places, strict=True)]
    rows += [replace(row, answer="yes" if n < 10 else "no") for n, row in enumerate(frames)]

    def parts():
        number = {row.image_key: n for n, row in enumerate(frames)}
        return sorted(sorted({number[r.image_key] for r in s}) for s in prototype_rows(rows, 5))

    assert parts() == [[*range(10)], [*range(10, 16)], [*range(16, 40)]]
    monkeypatch.setattr(prototypes, "MOST_PROTOTYPES", 4)
    assert parts() == [[*range(10)], [*range(10, 40)]]


def test_each_prototype_gets_a_new_image_and_the_rest_go_by_size():
    rows = made_up_task(0)[0]
    assert Counter(assigned_prototypes(rows[:13], [300, 700, 1]).values()) == {0: 4, 1: 8, 2: 1}
    assert list(assigned_prototypes(rows[:2], [300, 700, 1]).values()) == [1, 0]


def test_a_rare_question_is_not_kept_and_the_new_tasks_take_its_share(bank):
    rows, file = made_up_task(0)
    rows = [replace(row, answer="yes") for row in rows]
    rows += [replace(row, question=f"case {n}") for n, row in enumerate(rows[:10])]
    first = next_run((rows, file), bank).finished(bank)
    kept = {"images": 40, "questions": {"Is tool 0 there?": 40}, "rare": 10}
    assert first.state_value("prototypes") == [kept]
    options = LmtRehearse.Options(questions_per_image=50)
    asked = Counter(r.question for r in LmtRehearse.rehearsal(made_up_task(1)[0], first, options))
    assert asked.keys() == {"Is tool 0 there?", "Is tool 1 there?"}
    assert asked["Is tool 1 there?"] / asked.total() == pytest.approx(0.2, abs=0.04)


def test_a_task_of_too_few_images_leaves_nothing_and_is_not_rehearsed(bank):
    first = next_run(made_up_task(0, count=4), bank).finished(bank)
    assert list(state_of(first)) == ["prototypes"] and first.state_value("prototypes") == []
    assert next_run(made_up_task(1), bank, first).rehearsals == {}


def test_its_controls_differ_only_in_the_frozen_teacher(every_method):
    real, flat, none = (run_of(n, 2) for n in ("lmt-rehearse", *LmtRehearse.controls))
    assert np.array_equal(real.teachers[-1][0], flat.teachers[-1][0])
    assert np.ptp(flat.teachers[-1][1].logits) == 0 < np.ptp(real.teachers[-1][1].logits)
    assert len(none.teachers) == 1 and none.teachers[0][0] == pytest.approx(1 - real.alpha)
    assert real.rehearsals[1].rows == flat.rehearsals[1].rows == none.rehearsals[1].rows
    assert list(run_of("lmt-rehearse").rehearsals) == [1, 2]


def test_unlabelled_frames_are_asked_about_and_are_retired_with_their_task(
    project, monkeypatch, capsys
):
    monkeypatch.setattr("logitbank.stages.project.dvc.out_of_date", lambda _: [])
    name, stamp = "rehearse-no-llm", Path("work/inputs/code/cache-features.json")
    list_unlabelled("tasks/b")
    assert run("survey") == 0
    unused = stamp.read_text()
    set_params(methods=[name], options={"lmt-rehearse": REHEARSING})
    assert run("plan") == 0 and "unlabelled" in capsys.readouterr().out
    run_stages()
    assert stamp.read_text() != unused
    frames, rows = {row.image_key for row in step_of(2).unlabelled()}, step_of(2).rows("train")
    asked = run_of(name, 2).rehearsals[1].rows
    assert len(frames) == 2 and {r.image_key for r in asked} == frames | {r.image_key for r in rows}
    before, traces = model(name).files, [*frames, *(row.key for row in asked)]
    assert run("retire", "b", "--yes") == 0
    left = [file.read_bytes() for file in files_in(project.root) if "tasks" not in file.parts]
    assert not [key for key in traces if any(key.encode() in content for content in left)]
    assert run("cache-teacher", "--step", 3) == run("train-student", "--step", 3) == 0
    assert model(name).files == before and list(run_of(name).rehearsals) == [1, 2]
