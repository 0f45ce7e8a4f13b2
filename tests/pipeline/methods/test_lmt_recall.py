"""`lmt-recall`: its analytic heads, its router and its rehearsal."""

from dataclasses import replace

import numpy as np
import torch
from projects import (
    model,
    run_of,
)
from sklearn.linear_model import Ridge
from streams import accuracy_on, made_up_task, run_on

from logitbank.cache.features import Features
from logitbank.pipeline.settings import POOLING, TrainSettings
from logitbank.pipeline.students.factory import load_student, logits_of
from logitbank.pipeline.students.task_heads import TaskHeads, by_task, random_features
from logitbank.pipeline.students.words import BUCKETS
from logitbank.pipeline.training.dataset import StepDataset

FAST = {"features": 512, "strength": 0, "rehearsal": 0}


def test_old_heads_never_change_and_the_router_is_as_if_fitted_on_all_rows(every_method):
    student, options = load_student(model("lmt-recall")), run_of("lmt-recall").options
    features, tasks = [], []
    for step, task in enumerate(student.analytic, 1):
        dataset = StepDataset(run_of("lmt-recall", step), student)
        rows, common = dataset.rows, [student.answers[n] for n in task.common]
        patches, questions = (
            dataset.patches([r.image_key for r in rows]),
            [r.question for r in rows],
        )
        own = random_features(patches, questions, options.features).cpu()
        answers = np.float64([[row.answer == name for name in common] for row in rows])
        head = Ridge(options.ridge, fit_intercept=False).fit(own.double(), answers).coef_.T
        np.testing.assert_allclose(task.ridge.cpu(), head, atol=1e-3)
        then = load_student(model("lmt-recall", step))
        network = then.head(then.represent(patches, questions))[:, task.columns]
        torch.testing.assert_close(task.expert(patches, questions), network)
        assert task.expert.answers == sorted({row.answer for row in rows})
        features.append(own)
        tasks += [np.eye(3)[step - 1]] * len(rows)
    router = Ridge(options.ridge, fit_intercept=False).fit(torch.cat(features).double(), tasks)
    np.testing.assert_allclose(student.analytic.ordered_router.cpu(), router.coef_.T, atol=1e-3)


def test_a_question_in_new_words_is_left_to_the_networks(every_method):
    student = load_student(model("lmt-recall")).cpu()
    patches, questions = torch.rand(2, 4, 16), ["zebra stripes", "What organ is being operated on?"]
    mixed = student(patches, questions)
    student.analytic.share.zero_()
    pairs = zip(mixed, student(patches, questions), strict=True)
    assert [torch.allclose(*pair, atol=1e-5) for pair in pairs] == [True, False]


def free_text(number):
    """Each question is asked once, and most answers are given once."""
    rows, file = made_up_task(number)
    return [
        replace(
            row,
            question=f"is tool {number} there in case {n}",
            answer=f"finding {number} {n}" if n < 12 else f"{row.answer} {number}",
        )
        for n, row in enumerate(rows)
    ], file


def test_free_text_is_learnt_and_kept_with_no_rare_text_and_no_head_for_a_rare_answer(bank):
    tasks, training = [free_text(0), free_text(1)], {"epochs": 60, "rate": 0.02}
    settings = POOLING.model_copy(update={"width": 16, "dropout": 0})
    first = run_on(tasks[0], bank, "lmt-recall", student=settings, **training)
    first = replace(first, options=first.options.model_copy(update=FAST)).finished(bank)
    second = run_on(tasks[1], bank, "lmt-recall", first, student=settings, **training)
    second = replace(second, options=second.options.model_copy(update=FAST)).finished(bank)
    assert accuracy_on(tasks[0], second) >= accuracy_on(tasks[0], first) - 0.03 > 0.85
    assert second.state_value("questions") == {}
    assert second.about["notes"] == {"rows": 40, "rare_answer_rows": 12}
    student = load_student(second)
    for number, task in enumerate(student.analytic):
        assert [student.answers[n] for n in task.common] == [f"no {number}", f"yes {number}"]
        assert (task.ridge.shape[1], task.expert.head.out_features) == (2, 14)
    assert len(student.answers) == 28


def test_the_heads_of_release_one_give_the_logits_that_they_gave(every_method):
    """That release kept one array of tasks × features × all answers, and no experts."""
    student, chance = load_student(model("ft")).cpu(), torch.Generator().manual_seed(0)
    heads = torch.randn(2, 32, len(student.answers), generator=chance)
    heads[0, :, 3:] = 0
    router, patches = torch.randn(32, 2, generator=chance), torch.rand(5, 4, 16, generator=chance)
    old = {"heads": heads, "router": router, "share": torch.tensor(0.5)}
    old["familiar"] = torch.ones(BUCKETS, dtype=torch.bool)
    weights = by_task(student.state_dict() | {f"analytic.{k}": v for k, v in old.items()})
    questions = 5 * ["Where is it?"]
    network = student(patches, questions)
    features = random_features(patches, questions, 32, ordered=False)
    routes = (10 * features @ router).softmax(1)
    scores = ((features @ heads) * routes.T[..., None]).sum(0).clamp(min=0)
    chances = 0.5 * scores / scores.sum(1, keepdim=True).clamp(min=1) + 0.5 * network.softmax(1)
    student.analytic = TaskHeads.shaped_for(weights, student.answers, None)
    student.load_state_dict(weights)
    torch.testing.assert_close(student(patches, questions), chances.log().log_softmax(1))


def test_old_questions_are_rehearsed_on_new_images_from_the_last_students_store(every_method):
    found = run_of("lmt-recall")
    assert list(found.rehearsals) == [2]
    pairs, targets = found.rehearsals[2].rows, found.rehearsals[2].targets
    old = {row.question for step in (1, 2) for row in run_of("ft", step).rows}
    assert {pair.question for pair in pairs} <= old
    assert {pair.image_key for pair in pairs} == {row.image_key for row in found.rows}
    live = logits_of(load_student(found.parent), pairs, Features(found.features[0]))
    np.testing.assert_allclose(targets.logits, live, atol=1e-3)


def test_rehearsal_keeps_the_network_nearer_its_old_answers(every_method, bank):
    def distance(rehearsal):
        found = replace(
            run_of("lmt-recall", rehearsal=rehearsal, strength=1e-6),
            training=TrainSettings(rate=1e-3, epochs=15, curves=False),
        )
        student = load_student(found.finished(bank))
        student.analytic = None
        torch.manual_seed(0)
        return found.method(StepDataset(found, student), {}).rehearsal_loss(student, 200)

    assert distance(1.0) < distance(0) - 0.05
