"""Fine-tuning: each task in turn, with nothing done against forgetting."""

from logitbank.pipeline.methods.base import Method
from logitbank.pipeline.settings import MethodOptions, Positive


class FineTuningOptions(MethodOptions):
    rate_factor: Positive = 0.1


class FineTuning(Method):
    name = "ft"
    keeps = "nothing"
    Options = FineTuningOptions
