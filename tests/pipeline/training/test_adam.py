"""The students' optimiser, against PyTorch's own."""

import subprocess
import sys
from copy import deepcopy

import pytest
import torch
from helpers import REPOSITORY

from logitbank.pipeline.training.adam import Adam
from logitbank.pipeline.training.loop import train_step


@pytest.mark.parametrize(("kind", "decay"), [(torch.optim.Adam, 0.0), (torch.optim.AdamW, 0.3)])
def test_it_goes_on_from_pytorchs_state_to_the_same_bytes(kind, decay):
    def groups(model):
        return [{"params": [*layer.parameters()], "weight_decay": decay} for layer in model]

    def train(model, optimiser, layers):
        for _ in range(3):
            train_step(optimiser, [model[:layers](inputs).square().sum()])

    inputs = torch.randn(7, 5)
    theirs = torch.nn.Sequential(torch.nn.Linear(5, 33), torch.nn.Linear(33, 2))
    reference = kind(groups(theirs), fused=True)
    # The second layer has no gradient at first, and so no state.
    train(theirs, reference, 1)
    ours = deepcopy(theirs)
    adam = Adam(groups(ours))
    adam.load_state_dict(deepcopy(reference.state_dict()))
    train(theirs, reference, 2), train(ours, adam, 2)
    found = [ours.state_dict(), adam.state_dict()["state"]]
    expected = [theirs.state_dict(), reference.state_dict()["state"]]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.slow
def test_training_a_student_does_not_import_the_compiler(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    program = (
        f"import sys; sys.path.append({str(REPOSITORY / 'tests')!r}); from streams import *;"
        "from logitbank.cache.bank import Bank; bank, student = Bank('bank'), StudentSettings();"
        "run_on(made_up_task(0), bank, student=student, epochs=1).finished(bank);"
        "sys.exit('torch._dynamo' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
