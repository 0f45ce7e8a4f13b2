"""The selective scan, in log(length) rounds over all steps at once."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

# The states are 16 times the size of the input. So they are made a tile at a time, small enough
# for a processor's cache, and are made again for the gradient.
TILE_VALUES = {"cpu": 2**21, "cuda": 2**27}


def selective_scan(step: Tensor, inputs: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """y_t = c_t · h_t, where h_t = exp(step_t a) h_(t−1) + step_t b_t u_t for the inputs u.

    `step`, `inputs` and the result are length × scans × channels. `a` is scans × states ×
    channels, and `b` and `c` are length × scans × states.
    """
    return _Scan.apply(step, step * inputs, a, b, c)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *tensors: Tensor) -> Tensor:
        context.save_for_backward(*tensors)
        step, drive, a, b, c = tensors
        outputs = torch.empty_like(drive)
        for tile in _tiles(step, a):
            _, states = _states(step[:, tile], drive[:, tile], a[tile], b[:, tile])
            outputs[:, tile] = states.mul_(c[:, tile, :, None]).sum(2)
        return outputs

    @staticmethod
    def backward(context: Any, *outputs: Tensor) -> tuple[Tensor, ...]:
        saved, (gradient,) = context.saved_tensors, outputs
        step, drive, a, b, c = saved
        gradients = [tensor.new_zeros(tensor.shape) for tensor in saved]
        of_step, of_drive, of_a, of_b, of_c = gradients
        for tile in _tiles(step, a):
            links, states = _states(step[:, tile], drive[:, tile], a[tile], b[:, tile])
            of_outputs = gradient[:, tile, None]
            of_c[:, tile] = (states * of_outputs).sum(3)
            of_states = c[:, tile, :, None] * of_outputs
            _carry_back(links, of_states)
            of_exponents = links.mul_(states[:-1]).mul_(of_states[1:])
            of_b[:, tile] = torch.mul(of_states, drive[:, tile, None], out=states).sum(3)
            of_drive[:, tile] = of_states.mul_(b[:, tile, :, None]).sum(2)
            of_step[1:, tile] = torch.mul(of_exponents, a[tile], out=states[1:]).sum(2)
            of_a[tile] = of_exponents.mul_(step[1:, tile, None]).sum(0)
        return tuple(gradients)


def _tiles(step: Tensor, a: Tensor) -> Iterator[slice]:
    size = max(1, TILE_VALUES[step.device.type] // (len(step) * a[0].numel()))
    return (slice(start, start + size) for start in range(0, len(a), size))


def _states(step: Tensor, drive: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The decay between each step and the next, and every h."""
    links = (step[1:, :, None] * a).exp_()
    states = b[..., None] * drive[:, :, None]
    _carry_on(links, states)
    return links, states


def _carry_on(links: Tensor, values: Tensor) -> None:
    """values[t + 1] += links[t] · values[t], in turn: join pairs, scan those, fill in the rest."""
    if len(values) > 1:
        values[1::2].addcmul_(links[::2], values[:-1:2])
        _carry_on(links[1:-1:2] * links[2::2], values[1::2])
        values[2::2].addcmul_(links[1::2], values[1:-1:2])


def _carry_back(links: Tensor, values: Tensor) -> None:
    """values[t] += links[t] · values[t + 1], from the end."""
    if len(values) > 1:
        values[:-1:2].addcmul_(links[::2], values[1::2])
        _carry_back(links[:-1:2] * links[1::2], values[::2])
        values[1:-1:2].addcmul_(links[1::2], values[2::2])
