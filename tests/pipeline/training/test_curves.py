"""What is recorded after each epoch, the choice of the best one, and weight decay."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import load_file
from streams import STUDENT, accuracy_on, leave_unfinished, made_up_task, run_on

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.pipeline.data.rows import in_fixed_order
from logitbank.pipeline.methods import LmtRecall, LmtTransfer, Method
from logitbank.pipeline.settings import POOLING
from logitbank.pipeline.students.checkpoint import WEIGHTS
from logitbank.pipeline.training.targets import Targets
from logitbank.pipeline.training.transfer import Transfer

NOISY = STUDENT.model_copy(update={"dropout": 0.2})
TRAINING = {"student": NOISY, "epochs": 6, "batch_size": 8, "rate": 0.003, "schedule": "constant"}


@pytest.fixture
def contrary():
    """Validation rows with the opposite answers, which get worse as the student learns."""
    rows, file = made_up_task(0, seed=1)
    return [replace(row, answer="no" if row.answer == "yes" else "yes") for row in rows], file


def test_curves_leave_the_student_as_it_is_and_end_at_its_accuracy(bank):
    task, val = made_up_task(0), made_up_task(0, seed=1)
    plain = run_on(task, bank, **TRAINING).finished(bank)
    watched = run_on(task, bank, val=[val], curves=True, **TRAINING).finished(bank)
    assert watched.files == plain.files and "validation" not in plain.about["curves"]
    assert watched.about["curves"]["validation"][-1] == accuracy_on(val, watched)


def test_the_best_epoch_is_the_student_that_stopped_there(bank, contrary):
    task = made_up_task(0)
    best = run_on(task, bank, val=[contrary], keep="best", **TRAINING).finished(bank)
    accuracies, kept = (best.about["curves"][name] for name in ("validation", "kept_epoch"))
    assert accuracy_on(contrary, best) == max(accuracies) > accuracies[-1]
    stopped = run_on(task, bank, **TRAINING | {"epochs": kept}).finished(bank)
    assert best.files == stopped.files


def test_the_best_epoch_outlives_an_interruption(bank, contrary):
    run = run_on(made_up_task(0), bank, val=[contrary], keep="best", **TRAINING).shared_start
    unbroken = run.finished(Bank("other"))
    leave_unfinished(run, bank, steps=27)
    resumed = run.finished(bank)
    assert (resumed.files, resumed.about["curves"]) == (unbroken.files, unbroken.about["curves"])


def with_its_own_answers(number, **more):
    rows, file = made_up_task(number, **more)
    return [replace(row, answer=f"{row.answer} {number}") for row in rows], file


def recalling(bank, method, number, parent, val, experts=True, **training):
    """A run whose tasks share no answer, so that the bare network forgets the first entirely."""
    task, small = with_its_own_answers(number), POOLING.model_copy(update={"width": 16})
    settings = TRAINING | {"student": small, "rate": 0.02} | training
    run = run_on(task, bank, "lmt-recall", parent, val=val, **settings)
    options = method.Options(features=64, strength=0, rehearsal=0, experts=experts)
    if method.transfer_source:
        rows, answers = in_fixed_order(task[0]), [f"no {number}", f"yes {number}"]
        contrary = np.float32([[4 * (row.answer != name) for name in answers] for row in rows])
        taught = Transfer(rows, task[1], 2.0, [(1.0, Targets(answers, contrary))])
        run = replace(run, transfer=taught)
    return replace(run, method=method, options=options)


@pytest.mark.parametrize(
    ("method", "experts"), [(LmtRecall, True), (LmtRecall, False), (LmtTransfer, True)]
)
def test_each_epoch_is_scored_as_the_finished_student_would_answer(bank, method, experts):
    val, parent = [with_its_own_answers(n, count=100, seed=1) for n in (0, 1)], None

    class Slow(method):
        source = "finishes a copy after each epoch"

        def finish(self, student):
            super().finish(student)

    for number in (0, 1):
        given = number, parent, val[: number + 1], experts
        best, slow = (
            recalling(bank, m, *given, keep="best").finished(bank) for m in (method, Slow)
        )
        accuracies, kept = (best.about["curves"][name] for name in ("validation", "kept_epoch"))
        answered = np.mean([accuracy_on(task, best) for task in val[: number + 1]])
        assert answered == pytest.approx(max(accuracies)) and len(set(accuracies)) > 1
        assert accuracies == slow.about["curves"]["validation"]
        assert best.files == recalling(bank, method, *given, epochs=kept).finished(bank).files
        parent = best


def test_a_finish_of_the_users_own_counts_in_each_epoch_and_disturbs_none(bank, contrary):
    class Turned(Method):
        """It answers with the opposite of a head that it keeps in its state."""

        source = "turned"

        def loss(self, student, batch):
            self.state["head"] = student.head.weight.detach().clone()
            self.last_loss = super().loss(student, batch)
            return self.last_loss

        def finish(self, student):
            student.head.weight.data = -self.state["head"]

    def finished(val, **training):
        run = run_on(made_up_task(0), bank, val=[val], **TRAINING | training)
        return replace(run, method=Turned).finished(bank)

    watched = finished(contrary, curves=True)
    assert watched.about["curves"]["validation"][-1] == accuracy_on(contrary, watched) > 0.7
    assert watched.files == finished(contrary).files
    best = finished(made_up_task(0, seed=2), keep="best")
    kept = best.about["curves"]["kept_epoch"]
    assert kept < TRAINING["epochs"] and best.files == finished(contrary, epochs=kept).files


def test_the_best_epoch_needs_validation_rows(bank):
    with pytest.raises(LogitbankError, match="split-task --validation"):
        run_on(made_up_task(0), bank, keep="best")


@pytest.mark.parametrize(("method", "term"), [("lwf", "teachers"), ("online-ewc", "penalty")])
def test_the_terms_add_up_to_the_loss(bank, method, term):
    parent = run_on(made_up_task(0), bank, method, epochs=2).finished(bank)
    about = run_on(made_up_task(1), bank, method, parent, epochs=3).finished(bank).about
    terms = about["curves"]["terms"]
    assert set(terms) == {"true answers", term} and min(own[-1] for own in terms.values()) > 0
    assert np.sum(list(terms.values()), axis=0) == pytest.approx(about["losses"], rel=1e-4)


def test_weight_decay_shrinks_the_matrices_and_not_the_norms(bank):
    def weights(decay):
        run = run_on(made_up_task(0), bank, weight_decay=decay, **TRAINING)
        return load_file(run.finished(bank).file(WEIGHTS))

    free, decayed = weights(0), weights(10)
    ratios = {name: float(decayed[name].norm() / free[name].norm()) for name in free}
    assert all(ratios[name] < 0.8 for name in free if free[name].ndim > 1)
    assert min(ratios[name] for name in free if "norm" in name and "weight" in name) > 0.9
