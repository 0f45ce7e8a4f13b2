"""Joint training on the rows of every task so far: the upper bound."""

from logitbank.pipeline.training.method import Method


class Joint(Method):
    name = "joint"
    keeps = "every old row"
    exemplar_free = False
    reads_old_rows = True
    candidates = tuple({"rate_factor": factor} for factor in (1.0, 0.5, 0.25, 2.0))
