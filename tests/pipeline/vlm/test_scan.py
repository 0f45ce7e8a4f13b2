"""VP-LoRA's scan against its equations."""

import pytest
import torch
from torch.nn.functional import softplus

from logitbank.pipeline.vlm.adapters import vss
from logitbank.pipeline.vlm.adapters.vss import STATES, FourWayScan


def step_by_step(module, grid):
    """SS2D on one image, a cell at a time, straight from its equations."""
    height, width, _ = grid.shape
    by_row = [(r, c) for r in range(height) for c in range(width)]
    by_column = [(r, c) for c in range(width) for r in range(height)]
    result = torch.zeros_like(grid)
    for n, order in enumerate([by_row, by_column, by_row[::-1], by_column[::-1]]):
        state, a = 0, -module.a_log[n].exp()
        for cell in order:
            u = grid[cell]
            s, b, c = module.select[n](u).split([module.step[n].in_features, STATES, STATES])
            delta = softplus(module.step[n](s))
            state = (delta * a).exp() * state + delta * b[:, None] * u
            result[cell] = result[cell] + c @ state + module.skip[n] * u
    return result


@pytest.mark.parametrize("grid", [(1, 1), (1, 2), (3, 5), (4, 4), (7, 2)])
def test_the_scan_equals_a_loop_in_value_and_gradient(grid, monkeypatch):
    monkeypatch.setitem(vss.TILE_VALUES, "cpu", 3 * grid[0] * grid[1] * STATES * 6)
    torch.manual_seed(0)
    module = FourWayScan(6, 2).double()
    for parameter in module.parameters():
        parameter.data += torch.randn_like(parameter)
    images = torch.randn(2, *grid, 6, dtype=torch.double, requires_grad=True)
    weights, inputs = torch.randn_like(images), [images, *module.parameters()]
    fast, slow = module(images), torch.stack([step_by_step(module, image) for image in images])
    torch.testing.assert_close(fast, slow)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, weights) for y in (fast, slow)))


def test_the_scan_starts_as_published():
    torch.manual_seed(0)
    module = FourWayScan(256, 4)
    steps = softplus(torch.cat([layer.bias for layer in module.step]))
    assert 0.001 <= steps.min() < 0.0012 and 0.09 < steps.max() <= 0.1
    assert 0.49 < module.step[0].weight.abs().max() <= 0.5
    torch.testing.assert_close(module.a_log[2, :, 9].exp(), torch.arange(1.0, 17))
