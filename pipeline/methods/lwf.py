"""Learning without Forgetting: cross-entropy, plus λ times distillation from the last student."""

from collections.abc import Sequence
from types import MappingProxyType

from logitbank.pipeline.settings import DistillSettings, MethodOptions, Positive
from logitbank.pipeline.training.method import Method
from logitbank.pipeline.weights import Evidence, Weights


class LwfOptions(MethodOptions):
    rate_factor: Positive = 0.3
    strength: Positive = 3.0


class LearningWithoutForgetting(Method):
    name = "lwf"
    keeps = "the last student"
    Options = LwfOptions
    with_pooling = MappingProxyType({"strength": 1, "rate_factor": 0.1})
    candidates = (
        {"strength": 1, "rate_factor": 0.1},
        {"strength": 1, "rate_factor": 1},
        {"strength": 0.3, "rate_factor": 0.1},
        {"strength": 1, "rate_factor": 0.3},
    )

    @classmethod
    def past_steps(cls, step: int) -> Sequence[int]:
        return range(1, step)[-1:]

    @classmethod
    def distillation(cls, settings: DistillSettings) -> DistillSettings:
        return DistillSettings(temperature=settings.temperature, scale_by_temperature=False)

    @classmethod
    def weights(cls, evidence: Evidence, settings: DistillSettings, options: LwfOptions) -> Weights:
        return Weights(alpha=1.0, beta=options.strength)
