"""`lmt-recall`: its analytic heads, its router and its rehearsal."""

from dataclasses import replace

import numpy as np
import torch
from projects import (
    model,
    run_of,
    state_of,
)
from sklearn.linear_model import Ridge

from logitbank.cache.features import Features
from logitbank.pipeline.methods.lmt_recall import common_rows
from logitbank.pipeline.settings import TrainSettings
from logitbank.pipeline.students.analytic import random_features
from logitbank.pipeline.students.loading import load_student, logits_of
from logitbank.pipeline.training.dataset import StepDataset


def test_old_heads_never_change_and_the_router_is_as_if_fitted_on_all_rows(every_method):
    student, options = load_student(model("lmt-recall")), run_of("lmt-recall").options
    features, tasks = [], []
    for step in (1, 2, 3):
        dataset = StepDataset(run_of("lmt-recall", step), student)
        rows = common_rows(dataset.rows, options.min_images)
        patches = dataset.patches([row.image_key for row in rows])
        own = random_features(patches, [row.question for row in rows], options.features).cpu()
        answers = np.float64([[row.answer == name for name in student.answers] for row in rows])
        head = Ridge(options.ridge, fit_intercept=False).fit(own.double(), answers).coef_.T
        np.testing.assert_allclose(student.analytic.heads[step - 1].cpu(), head, atol=1e-3)
        features.append(own)
        tasks += [np.eye(3)[step - 1]] * len(rows)
    router = Ridge(options.ridge, fit_intercept=False).fit(torch.cat(features).double(), tasks)
    np.testing.assert_allclose(student.analytic.router.cpu(), router.coef_.T, atol=1e-3)


def test_a_question_in_new_words_is_left_to_the_network(every_method):
    student = load_student(model("lmt-recall")).cpu()
    patches, questions = torch.rand(2, 4, 16), ["zebra stripes", "What organ is being operated on?"]
    mixed, student.analytic = student(patches, questions), None
    network = student(patches, questions).log_softmax(1)
    assert [torch.allclose(a, b, atol=1e-5) for a, b in zip(mixed, network, strict=True)] == [
        True,
        False,
    ]


def test_a_rare_question_or_answer_leaves_nothing_in_the_method_state(every_method, bank):
    found = run_of("lmt-recall", step=1)
    known = found.rows[0]
    rare = [
        *3 * [replace(known, question="Is this the scar of the patient in bed 4?")],
        replace(known, question="What organ is being operated on?", answer="zebra"),
    ]
    plain, with_rare = (
        replace(found, rows=[*found.rows, *more]).finished(bank) for more in ([], rare)
    )
    for name in ("router.gram", "router.sums", "questions"):
        assert torch.equal(state_of(plain)[name], state_of(with_rare)[name])
    heads = [load_student(checkpoint).analytic.heads for checkpoint in (plain, with_rare)]
    torch.testing.assert_close(heads[0], heads[1][..., :-1])
    assert not heads[1][..., -1].any()


def test_old_questions_are_rehearsed_on_new_images_from_the_last_students_store(every_method):
    found = run_of("lmt-recall")
    pairs, targets = found.rehearsal
    old = {row.question for step in (1, 2) for row in run_of("ft", step).rows}
    assert {pair.question for pair in pairs} <= old
    assert {pair.image_key for pair in pairs} == {row.image_key for row in found.rows}
    live = logits_of(load_student(found.parent), pairs, Features(found.features[0]))
    np.testing.assert_allclose(targets.logits, live, atol=1e-3)


def test_rehearsal_keeps_the_network_nearer_its_old_answers(every_method, bank):
    def distance(rehearsal):
        found = replace(
            run_of("lmt-recall", rehearsal=rehearsal, strength=1e-6),
            training=TrainSettings(epochs=15),
        )
        student = load_student(found.finished(bank))
        student.analytic = None
        torch.manual_seed(0)
        return StepDataset(found, student).rehearsal_loss(student, 200)

    assert distance(1.0) < distance(0) - 0.05
