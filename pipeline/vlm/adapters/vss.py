"""The visual state space block, which VP-LoRA puts before a LoRA layer, and its selective scan."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

# The states are 16 times the size of the input. So they are made a tile at a time, small enough
# for a processor's cache, and are made again for the gradient.
TILE_VALUES = {"cpu": 2**21, "cuda": 2**27}
STATES = 16
DIRECTIONS = 4
FIRST_STEPS = (0.001, 0.1)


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


class VssBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        inner = 2 * width
        self.norm = nn.LayerNorm(width)
        self.widen = nn.Linear(width, 2 * inner, bias=False)
        self.convolve = nn.Conv2d(inner, inner, 3, padding=1, groups=inner)
        self.scan = FourWayScan(inner, math.ceil(width / 16))
        self.scanned_norm = nn.LayerNorm(inner)
        self.narrow = nn.Linear(inner, width, bias=False)

    def forward(self, grids: Tensor) -> Tensor:
        """Takes and gives images × height × width × features."""
        inputs, gate = self.widen(self.norm(grids)).chunk(2, dim=-1)
        inputs = silu(self.convolve(inputs.permute(0, 3, 1, 2))).permute(0, 2, 3, 1)
        return grids + self.narrow(self.scanned_norm(self.scan(inputs)) * silu(gate))


class FourWayScan(nn.Module):
    """SS2D: along the rows, along the columns, and both backwards, with parameters for each way."""

    def __init__(self, channels: int, rank: int) -> None:
        super().__init__()
        self.select = nn.ModuleList(
            nn.Linear(channels, rank + 2 * STATES, bias=False) for _ in range(DIRECTIONS)
        )
        # PyTorch starts these weights uniform in ±rank^−0.5, as is wanted.
        steps = [nn.Linear(rank, channels) for _ in range(DIRECTIONS)]
        for layer in steps:
            first = torch.empty(channels).uniform_(*map(math.log, FIRST_STEPS)).exp()
            layer.bias = nn.Parameter(first.expm1().log())
        self.step = nn.ModuleList(steps)
        rates = torch.arange(1.0, STATES + 1).log()
        self.a_log = nn.Parameter(rates[:, None].repeat(DIRECTIONS, 1, channels))
        self.skip = nn.Parameter(torch.ones(DIRECTIONS, channels))

    def forward(self, grids: Tensor) -> Tensor:
        images, height, width, _ = grids.shape
        by_row = grids.permute(1, 2, 0, 3).flatten(0, 1)
        by_column = grids.permute(2, 1, 0, 3).flatten(0, 1)
        orders = [by_row, by_column, by_row.flip(0), by_column.flip(0)]
        chosen = [select(order) for select, order in zip(self.select, orders, strict=True)]
        steps = [
            layer(part[..., : -2 * STATES]) for layer, part in zip(self.step, chosen, strict=True)
        ]
        b, c = torch.cat(chosen, 1)[..., -2 * STATES :].chunk(2, dim=-1)
        a = -self.a_log.exp().repeat_interleave(images, dim=0, output_size=DIRECTIONS * images)
        scanned = selective_scan(softplus(torch.cat(steps, 1)), torch.cat(orders, 1), a, b, c)

        rows, columns, rows_back, columns_back = scanned.chunk(DIRECTIONS, dim=1)
        rows = (rows + rows_back.flip(0)).unflatten(0, (height, width))
        columns = (columns + columns_back.flip(0)).unflatten(0, (width, height))
        return (rows + columns.transpose(0, 1)).permute(2, 0, 1, 3) + self.skip.sum(0) * grids
