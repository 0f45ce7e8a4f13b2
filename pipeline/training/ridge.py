"""Ridge regression, solved exactly."""

from collections.abc import Iterable

import torch
from torch import Tensor


def solve(gram: Tensor, sums: Tensor, ridge: float) -> Tensor:
    penalised = gram.to(torch.float64, copy=True)
    penalised.diagonal().add_(ridge)
    return torch.cholesky_solve(sums.double(), torch.linalg.cholesky(penalised)).float()


def fit(batches: Iterable[tuple[Tensor, Tensor]], ridge: float, few_rows: bool) -> Tensor:
    """Features × targets, from batches of both. `few_rows` says that there are more features."""
    if few_rows:
        features, targets = (torch.cat(parts) for parts in zip(*batches, strict=True))
        return features.T @ solve(features @ features.T, targets, ridge)
    gram = sums = torch.zeros(())
    for features, targets in batches:
        gram, sums = gram + (features.T @ features).double(), sums + features.T @ targets
    return solve(gram, sums, ridge)
