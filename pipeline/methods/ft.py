"""Fine-tuning: each task in turn, with nothing done against forgetting."""

from logitbank.pipeline.methods.base import Method


class FineTuning(Method):
    name = "ft"
    keeps = "nothing"
