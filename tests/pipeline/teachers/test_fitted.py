"""Fitted teachers: heads on a frozen model's states."""

import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import made_up_rows, make_task, noise_image, write_csv
from projects import SMALL_HEADS, run

from logitbank.cache.errors import LogitbankError
from logitbank.cache.features import Features
from logitbank.cache.store import Store
from logitbank.pipeline.api import cache_llm
from logitbank.pipeline.data.task import read_task
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.teacher_choice import find_teacher
from logitbank.pipeline.settings import FittedSettings
from logitbank.pipeline.step.fitted_heads import head_runs, ready
from logitbank.pipeline.students.factory import load_student, logits_of
from logitbank.pipeline.teachers.fitted import folds_of


def fitted(folder, rows, **settings):
    found = find_teacher(folder, fitted=FittedSettings(**SMALL_HEADS | settings))
    return found.fitted_on(rows)


@pytest.mark.parametrize(
    ("groups", "wanted"),
    [
        ("aaaabbcd", [0, 0, 0, 0, 1, 1, 2, 2]),
        ("aaaaabbb", [0, 0, 0, 0, 0, 1, 1, 1]),
        ("aaaaaaaa", [0, 0, 0, 1, 1, 1, 2, 2]),
    ],
)
def test_a_fold_has_whole_groups_or_a_stretch_of_the_only_video(groups, wanted):
    rows = [replace(row, group=groups[n // 2]) for n, row in enumerate(made_up_rows(range(5, 13)))]
    folds = folds_of(rows, 3)
    assert [folds[row.key] for row in rows] == np.repeat(wanted, 2).tolist()
    assert folds_of(rows[::-1], 3) == folds


def test_heads_go_by_frame_only_if_asked_and_the_others_keep_their_key(task, model_folder):
    rows = read_task(task).split("train")
    plain, by_frame = (fitted(model_folder("dinov2"), rows, by_frame=on) for on in (False, True))
    assert set(plain.recipe["settings"]) == {"grid", "size", "states", "heads", "folds", "epochs"}
    assert plain.fingerprint != by_frame.fingerprint
    assert {(run.by_frame, run.box_weight) for run in head_runs(plain)} == {(False, 0)}
    assert {(run.by_frame, run.box_weight) for run in head_runs(by_frame)} == {(True, 1)}


def test_answers_that_it_can_only_learn_by_heart_earn_it_no_accuracy(tmp_path, model_folder, bank):
    """Each video shows one picture again and again, and has an answer of its own."""
    for video in range(6):
        noise_image(tmp_path / f"task/{video}.png", video)
    pairs = [(video, n) for video in range(6) for n in range(4)]
    table = [
        {"image": f"{v}.png", "question": f"q{n}", "answer": f"a{v}", "split": "train", "group": v}
        for v, n in pairs
    ]
    write_csv(tmp_path / "task/qa.csv", table)
    task, settings = read_task("task"), SMALL_HEADS | {"epochs": 40}
    asked = [replace(row, question="q9") for row in task.rows[::4]]
    given = task.answers(), model_folder("dinov2"), "s.zarr"
    store = cache_llm(task.rows, *given, fitted=settings, bank=bank.root)
    assert store.accuracy == 0
    with ready(fitted(given[1], task.rows, epochs=40), asked, bank, Workers()) as spec:
        assert spec.load().score(asked, task.answers()).argmax(1).tolist() == list(range(6))


@pytest.mark.parametrize(
    ("name", "states"), [("dinov2", "language"), ("idefics3", "language"), ("idefics3", "tower")]
)
def test_its_scores_are_those_of_the_right_heads(task, model_folder, bank, name, states):
    found = read_task(task)
    train, test = found.split("train"), found.split("test")
    spec = fitted(model_folder(name), train, heads=2, states=states)
    with ready(spec, [*train, *test], bank, Workers()) as able:
        scores, features = (
            able.load().score([train[0], test[0]], spec.answers),
            Features(able.states),
        )

        def chances(head, row):
            own = np.exp(logits_of(load_student(head), [row], features)[0])
            by_answer = dict(zip(head.answers, own / own.sum(), strict=True))
            return [by_answer.get(answer, 0) for answer in spec.answers]

        held_out = able.heads[2 + spec.folds[train[0].key]]
        wanted = (
            chances(held_out, train[0]),
            np.mean([chances(h, test[0]) for h in able.heads[:2]], 0),
        )
    np.testing.assert_allclose(np.exp(scores), wanted, atol=1e-5)
    assert train[0].image_key not in held_out.trained_images
    assert bool(features.questions) == ((name, states) == ("idefics3", "language"))


def test_an_encoder_is_fitted_unasked_and_only_a_new_answer_fits_it_again(
    task, model_folder, capsys
):
    def scored():
        assert (
            run("cache-llm", task, "--model", model_folder("dinov2"), "--out", "s.zarr", "--json")
            == 0
        )
        said = capsys.readouterr()
        return json.loads(said.out)["scored"], "Fitting the" in said.err, "dinov2: " in said.err

    assert all(scored()) and Store("s.zarr").teacher["kind"] == "fitted"
    assert not any(scored())
    table = task / "qa.csv"
    table.write_text(table.read_text().replace("kidney", "liver", 1))
    assert [bool(own) for own in scored()] == [True, True, False]


def test_what_cannot_be_fitted_is_refused_with_the_reason(tmp_path, model_folder):
    rows, heads = read_task(make_task(tmp_path / "one", train=1)).split("train"), FittedSettings()
    with pytest.raises(LogitbankError, match="at least two images"):
        fitted(model_folder("resnet"), rows)
    with pytest.raises(LogitbankError, match="is neither"):
        find_teacher("scores.zarr", fitted=heads)
    with pytest.raises(LogitbankError, match="runs in float32"):
        find_teacher(model_folder("resnet"), precision="int8")
    with pytest.raises(LogitbankError, match="resizes images itself"):
        fitted(model_folder("idefics3"), rows, size=64)
