"""The visual state space block, which VP-LoRA puts before a LoRA layer."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from logitbank.pipeline.vlm.scan import selective_scan

STATES = 16
DIRECTIONS = 4
FIRST_STEPS = (0.001, 0.1)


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
    """SS2D: along the rows, along the columns, and both backwards, each with its own parameters."""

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
            layer(own[..., : -2 * STATES]) for layer, own in zip(self.step, chosen, strict=True)
        ]
        b, c = torch.cat(chosen, 1)[..., -2 * STATES :].chunk(2, dim=-1)
        a = -self.a_log.exp().repeat_interleave(images, dim=0, output_size=DIRECTIONS * images)
        scanned = selective_scan(softplus(torch.cat(steps, 1)), torch.cat(orders, 1), a, b, c)

        rows, columns, rows_back, columns_back = scanned.chunk(DIRECTIONS, dim=1)
        rows = (rows + rows_back.flip(0)).unflatten(0, (height, width))
        columns = (columns + columns_back.flip(0)).unflatten(0, (width, height))
        return (rows + columns.transpose(0, 1)).permute(2, 0, 1, 3) + self.skip.sum(0) * grids
