"""AdamW for students, by the kernel of `torch.optim.AdamW(fused=True)`, and with its bytes.

That class imports PyTorch's compiler, which takes each process a second, and its checks take a
twentieth of a small student's step.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

MOMENTS = ("exp_avg", "exp_avg_sq")
CONSTANTS = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}


class Adam:
    """As much of `torch.optim.Optimizer` as the loop needs, with the same saved state."""

    def __init__(self, groups: Sequence[dict[str, Any]]) -> None:
        self.param_groups = [{"lr": 1e-3, "weight_decay": 0.0, **group} for group in groups]
        self._weights: list[Tensor] = [weight for group in groups for weight in group["params"]]
        self._state: dict[Tensor, dict[str, Tensor]] = {}

    def zero_grad(self) -> None:
        for weight in self._weights:
            weight.grad = None

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                states = list(map(self._state_of, weights))
                first, second, steps = ([s[name] for s in states] for name in (*MOMENTS, "step"))
                gradients = [weight.grad for weight in weights]
                settings: Any = CONSTANTS | {name: group[name] for name in ("lr", "weight_decay")}
                torch._foreach_add_(steps, 1)
                torch._fused_adamw_(weights, gradients, first, second, [], steps, **settings)

    def state_dict(self) -> dict[str, Any]:
        numbers = {weight: n for n, weight in enumerate(self._weights)}
        return {"state": {numbers[weight]: state for weight, state in self._state.items()}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._state = {self._weights[n]: state for n, state in saved["state"].items()}

    def _state_of(self, weight: Tensor) -> dict[str, Tensor]:
        if weight not in self._state:
            step = torch.zeros((), dtype=torch.float32, device=weight.device)
            self._state[weight] = {"step": step} | {n: torch.zeros_like(weight) for n in MOMENTS}
        return self._state[weight]
