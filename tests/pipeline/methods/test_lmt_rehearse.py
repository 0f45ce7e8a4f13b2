"""`lmt-rehearse`: what it keeps, what it asks its past students, and what that saves."""

import shutil
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tiny_encoders
import torch
from helpers import edit_rows, files_in, list_unlabelled, make_task
from projects import REHEARSING, model, run, run_of, run_stages, set_params, state_of, step_of
from streams import accuracy_on, made_up_task, run_on

from logitbank.cache.features import Features, write_features
from logitbank.cache.selection import LooseCells
from logitbank.cache.store import Store
from logitbank.pipeline.api import Trainer
from logitbank.pipeline.methods import LmtRehearse
from logitbank.pipeline.settings import POOLING
from logitbank.pipeline.students import prototypes
from logitbank.pipeline.students.checkpoint import Checkpoint
from logitbank.pipeline.students.factory import load_student
from logitbank.pipeline.students.prototypes import assigned_prototypes, prototype_rows
from logitbank.pipeline.training.dataset import StepDataset

SMALL = POOLING.model_copy(update={"width": 16, "dropout": 0})


def next_run(task, bank, parent=None, method="rehearse-no-llm", epochs=1):
    return run_on(task, bank, method, parent, student=SMALL, epochs=epochs, rate=0.02)


def with_values(task, values):
    """The task, with these features for its images."""
    rows, features = task[0], Features(task[1])
    cells = LooseCells(features.keys, ["patches"], np.float32(values)[:, None].__getitem__)
    file = Path(f"other-{task[1]}")
    write_features(file, cells, features.encoder, features.fingerprint)
    return rows, file


def moved(task, factor, shift):
    """The task, with images that are unlike those of the other tasks."""
    features = Features(task[1])
    return with_values(task, factor * features.read(features.keys) + np.float32(shift))


def prototypes_in(checkpoint):
    state = state_of(checkpoint)
    return (state["means"] * state["spread"]).numpy()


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
    spread = 2 ** (np.rint(4 * np.log2(spread)) / 4)
    second = next_run(new, bank, first)
    news = Features(new[1]).read(keys := Features(new[1]).keys)
    deviations = (news - news.mean(0)) / (news - news.mean(0)).std((0, 1))
    assigned = second.rehearsals[1].restyling.prototype_of
    means = np.stack([olds[assigned[key]].mean(0) for key in keys])
    wanted = spread * (np.rint(means / spread) + 0.6 * deviations)
    student = load_student(first)
    (batch,) = StepDataset(second, student).rehearsal_batches(120)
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


def test_a_task_of_too_few_images_leaves_nothing_and_is_not_rehearsed(bank, caplog):
    first = next_run(made_up_task(0), bank).finished(bank)
    assert "Warning" not in caplog.text
    tiny = next_run(made_up_task(1, count=4), bank, first).finished(bank)
    assert "prototypes for only 0 of the 4 training images of step 2" in caplog.text
    assert list(state_of(tiny)) == ["prototypes"] and tiny.state_value("prototypes") == []
    assert next_run(made_up_task(0, seed=1), bank, tiny).rehearsals == {}


@pytest.mark.parametrize(("scenes", "sizes"), [(1, []), (3, [12]), (4, [12, 12])])
def test_no_prototype_is_one_frame_of_a_video_in_which_nothing_moves(bank, scenes, sizes):
    rows, file = made_up_task(0, count=6 * scenes)
    rows = [replace(row, answer=f"scene {n // 6}") for n, row in enumerate(rows)]
    chance = np.random.default_rng(0)
    frames = chance.normal(size=(scenes, 16, 32)).repeat(6, axis=0)
    frames += 0.2 * chance.normal(size=frames.shape)
    student = next_run(with_values((rows, file), frames), bank).finished(bank)
    assert [kept["images"] for kept in student.state_value("prototypes")] == sizes
    for prototype in prototypes_in(student) if sizes else ():
        assert np.square(frames - prototype).mean((1, 2)).min() > 0.4


@pytest.mark.parametrize("count", [5, 39])
def test_runs_with_and_without_an_image_do_not_give_its_features(bank, count):
    frames = np.random.default_rng(0).normal(size=(40, 16, 128))
    rows, file = with_values(made_up_task(0), frames)
    rows = [replace(row, answer="yes") for row in rows]
    without, with_it = (
        size * prototypes_in(next_run((rows[:size], file), bank).finished(bank))
        for size in (count, count + 1)
    )
    # With exact means it is 1. A prototype of five has 0.45 with each of its images.
    assert np.corrcoef((with_it - without).ravel(), frames[count].ravel())[0, 1] < 0.5


def test_nor_do_their_spreads_give_the_sizes_of_its_features(bank):
    frames = np.random.default_rng(0).normal(size=(40, 1, 256))
    rows, file = with_values(made_up_task(0), frames)
    rows = [replace(row, answer="yes") for row in rows]
    without, with_it = (
        size * state_of(next_run((rows[:size], file), bank).finished(bank))["spread"] ** 2
        for size in (39, 40)
    )
    # With exact spreads it is 0.97.
    assert np.corrcoef(with_it - without, frames[39, 0] ** 2)[0, 1] < 0.5


def test_a_feature_that_hardly_varies_keeps_its_value(bank):
    task = moved(made_up_task(0), np.float32([1, 1, 1e-4, 0]), [0, 0, -50, 0])
    found = prototypes_in(next_run(task, bank).finished(bank))
    assert found[..., 2] == pytest.approx(-50, rel=0.01) and not found[..., 3].any()


@pytest.mark.parametrize(
    "student", [{"heads": 2}, {"kind": "light", "heads": 2}, {"kind": "conv-gru"}]
)
def test_any_student_rehearses_with_views_and_free_text_and_does_not_grow(student, model_folder):
    text = tiny_encoders.save("bert", Path("text"))
    trainer = Trainer(
        "rehearse-no-llm",
        options=REHEARSING,
        student={"width": 8, **student},
        code=tiny_encoders.EXAMPLE,
        features={
            "encoder": str(model_folder("resnet")),
            "grid": 2,
            "views": 1,
            "text_encoder": text,
        },
        train={"epochs": 1},
    )
    last, sizes = None, []
    for n in range(3):
        task = make_task(Path(f"task-{n}"), n)
        edit_rows(task, partial(in_free_text, task.name))
        list_unlabelled(task, seed=n)
        last = trainer.train_step(task, f"step-{n}", after=last)
        shutil.rmtree(task)
        files = Checkpoint(last.folder).files
        sizes.append({name: (last.folder / name).stat().st_size for name in files})
    assert Checkpoint(last.folder).about["curves"]["terms"]["rehearsal"][0] > 0
    assert sizes[2] == pytest.approx(sizes[0], abs=64)


def in_free_text(name, records):
    """Each task has one common question and two answers. No other question is asked twice."""
    common = {record["image"]: n for n, record in enumerate(records)}
    return [
        record | {"question": f"{name}?", "answer": "yes"}
        if n in common.values()
        else record | {"question": f"case {n} of {name}?", "answer": ["yes", "no"][n % 2]}
        for n, record in enumerate(records)
    ]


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
    shutil.rmtree("tasks/b")
    assert run("retire", "b", "--check") == 0
    assert run("cache-teacher", "--step", 3) == run("train-student", "--step", 3) == 0
    assert model(name).files == before and list(run_of(name).rehearsals) == [1, 2]
