"""Online EWC and EWC++."""

import pytest
import torch
from projects import model, run_of, state_of

from logitbank.pipeline.methods import METHODS
from logitbank.pipeline.students.factory import load_student
from logitbank.pipeline.training.dataset import StepDataset
from logitbank.pipeline.training.fisher import fisher, penalty


def test_online_ewc_adds_the_decayed_old_values_to_the_new(every_method, bank):
    found = run_of("online-ewc", decay=0.5)
    checkpoint = found.finished(bank)
    student = load_student(checkpoint)
    expected = fisher(student, StepDataset(found, student).shuffled())["head.bias"].cpu()
    old = state_of(found.parent)["fisher.head.bias"]
    expected[: len(old)] += 0.5 * old
    torch.testing.assert_close(state_of(checkpoint)["fisher.head.bias"], expected)


def test_ewc_plus_plus_tracks_a_moving_mean_and_freezes_it_scaled(every_method):
    found = run_of("ewc++", step=1, window=2)
    student = load_student(model("ewc++", 1))
    method = METHODS["ewc++"](StepDataset(found, student), {})
    batches = [method.dataset.batch(some) for some in torch.arange(8).split(2)]
    for batch in batches:
        method.loss(student, batch)
    method.finish(student)
    early, late = fisher(student, batches[:2]), fisher(student, batches[2:])
    running = {name: 0.9 * late[name] + 0.1 * 0.9 * early[name] for name in late}
    most = max(value.max() for value in running.values())
    torch.testing.assert_close(method.state["fisher.head.weight"], running["head.weight"] / most)


@pytest.mark.parametrize("name", ["online-ewc", "ewc++"])
def test_a_stronger_penalty_holds_the_weights_closer(every_method, bank, name):
    found = run_of(name)
    students = [load_student(run_of(name, strength=s).finished(bank)).cpu() for s in (1e-3, 1e6)]
    loose, tight = (penalty(student, state_of(found.parent)) for student in students)
    assert tight < loose / 2
