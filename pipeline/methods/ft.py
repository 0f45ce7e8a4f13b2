"""Fine-tuning: each task in turn, with nothing done against forgetting."""

from logitbank.pipeline.settings import MethodOptions, Positive
from logitbank.pipeline.training.method import Method


class FineTuningOptions(MethodOptions):
    rate_factor: Positive = 0.1


class FineTuning(Method):
    name = "ft"
    keeps = "nothing"
    Options = FineTuningOptions
