"""Training a student, on a small fixed stream."""

import numpy as np
import pytest
from golden import fix_weights
from streams import accuracy_on, made_up_task, run_on

from logitbank.pipeline.students import factory
from logitbank.pipeline.students.factory import new_student
from logitbank.pipeline.training import loop

# If these are meant to move, raise `training` in pipeline/versions.py too.
FIRST_STEP = [0.7061, 0.7071, 0.6795, 0.6682, 0.6541, 0.6475]
SECOND_STEP = [2.7901, 2.7493, 2.7418, 2.724, 2.7199, 2.7147]


def test_the_golden_loss_curves(bank, monkeypatch):
    monkeypatch.setattr(
        factory, "new_student", lambda *given: fix_weights(new_student(*given).cpu())
    )
    training = {"epochs": 6, "batch_size": 16, "rate": 0.005}
    first = run_on(made_up_task(0), bank, "lwf", **training).finished(bank)
    second = run_on(made_up_task(1), bank, "lwf", first, **training).finished(bank)
    assert first.about["losses"] == pytest.approx(FIRST_STEP, abs=5e-4)
    assert second.about["losses"] == pytest.approx(SECOND_STEP, abs=5e-4)


@pytest.mark.parametrize("seed", range(3))
def test_distillation_forgets_less_than_fine_tuning(bank, seed):
    training = {"seed": seed, "epochs": 10, "batch_size": 16, "rate": 0.01}
    old, new = (made_up_task(number, 200, seed=1) for number in (0, 1))
    first = run_on(made_up_task(0, 64), bank, **training).finished(bank)
    tuned, distilled = (
        run_on(made_up_task(1, 64), bank, method, first, **training).finished(bank)
        for method in ("ft", "lwf")
    )
    assert accuracy_on(old, first) > 0.75 and accuracy_on(new, tuned) > 0.85
    assert accuracy_on(old, distilled) > accuracy_on(old, tuned) + 0.1
    # It has not simply stood still.
    assert accuracy_on(new, distilled) > accuracy_on(new, first) + 0.1


@pytest.mark.parametrize(
    ("schedule", "shares"), [("constant", [1, 1, 1, 1]), ("cosine", [1, 1, 0.5, 0.5])]
)
def test_the_schedule_in_the_settings_is_the_one_used(bank, monkeypatch, schedule, shares):
    rates, step = [], loop.train_step

    def noting(optimiser, *rest):
        rates.append(optimiser.param_groups[0]["lr"])
        return step(optimiser, *rest)

    monkeypatch.setattr(loop, "train_step", noting)
    training = {"epochs": 2, "batch_size": 20, "rate": 0.01, "schedule": schedule}
    run_on(made_up_task(0), bank, **training).finished(bank)
    assert rates == pytest.approx(0.01 * np.array(shares))
