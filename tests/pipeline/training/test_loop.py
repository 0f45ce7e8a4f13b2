"""The one training loop: the rate of each step, and when it saves."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from logitbank.pipeline.lvlm.optimiser import Fit
from logitbank.pipeline.lvlm.settings import AdamWSettings
from logitbank.pipeline.settings import FitSettings
from logitbank.pipeline.training import loop
from logitbank.pipeline.training.loop import constant, cosine, warm_cosine


def loop_over(model, schedule, epochs):
    return loop.Loop(
        title="test",
        model=model,
        optimiser=torch.optim.SGD(model.parameters()),
        settings=FitSettings(rate=0.5, epochs=epochs, batch_size=1),
        schedule=schedule,
        epoch_seed=[0],
        unfinished=Path("unfinished"),
        trained_images=list,
    )


def falls_of(weight, train):
    """How far the weight falls at each step, where it is its own loss."""
    seen = []
    train(lambda _: seen.append(weight.item()) or [weight.sum()])
    return -np.diff([*seen, weight.item()])


@pytest.mark.parametrize("schedule", [constant, cosine, warm_cosine])
def test_each_step_is_taken_at_its_scheduled_rate(schedule):
    model = torch.nn.Linear(1, 1, bias=False).double()
    falls = falls_of(model.weight, lambda losses: loop_over(model, schedule, 3).run(50, losses))
    assert falls == pytest.approx([0.5 * schedule(step, 50, 3) for step in range(150)])


def test_adapters_and_grounding_models_take_the_warm_cosine():
    weight = torch.nn.Parameter(torch.zeros(1))
    fit = Fit("test", AdamWSettings(rate=0.5, epochs=3, batch_size=1), 0, Path("unfinished"), [])
    # Under a steady gradient, a step of Adam is as long as the rate.
    falls = falls_of(weight, lambda losses: fit.run({"bias": weight}, 1, losses))
    assert falls == pytest.approx([0.5, 0.375, 0.125], abs=1e-4)


@pytest.mark.parametrize(
    ("weights", "seconds_a_step", "saved_at"),
    [
        (10, 4, []),
        (10, 20, [3, 6, 9, 12]),
        # With Adam's moments that is 384 MB, which is allowed once in 96 seconds.
        (32_000_000, 20, [5, 10]),
    ],
    ids=["short run", "long run", "large model"],
)
def test_it_saves_by_the_clock_and_not_by_the_epoch(monkeypatch, weights, seconds_a_step, saved_at):
    model, steps, saves = torch.nn.Linear(1, 1), [], []
    model.bulk = torch.nn.Parameter(torch.empty(weights, device="meta"))
    clock = SimpleNamespace(monotonic=lambda: seconds_a_step * len(steps))
    monkeypatch.setattr(loop, "time", clock)
    monkeypatch.setattr(loop.Snapshot, "save", lambda _, losses, __: saves.append(len(losses)))
    loop_over(model, constant, epochs=6).run(2, lambda _: steps.append(1) or [model.bias.sum()])
    assert saves == saved_at
