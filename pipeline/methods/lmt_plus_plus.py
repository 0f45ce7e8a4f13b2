"""LMT++: distillation from every past student and from the VLM, with adaptive weights."""

from collections.abc import Sequence
from typing import Any, ClassVar

from logitbank.pipeline.settings import DistillSettings, MethodOptions, Positive
from logitbank.pipeline.training.method import Method
from logitbank.pipeline.weights import Evidence, Weights, adaptive_weights


class LmtOptions(MethodOptions):
    rate_factor: Positive = 0.1


class LmtPlusPlus(Method):
    name = varies = "lmt++"
    keeps = "every past student; answer counts"
    Options: ClassVar[type[LmtOptions]] = LmtOptions
    uses_vlm = True
    controls = ("uniform-llm", "no-llm")
    candidates = (
        {"rate_factor": 0.1, "distill": {"alpha": 0.8, "all_answers": False}},
        {"rate_factor": 0.1, "distill": {"alpha": 0.2, "all_answers": False}},
        {"rate_factor": 1.0, "distill": {"alpha": 0.5, "all_answers": True}},
        {"rate_factor": 0.1, "distill": {"alpha": 0.8, "all_answers": True}},
    )

    @classmethod
    def past_steps(cls, step: int) -> Sequence[int]:
        return range(1, step)

    @classmethod
    def weights(cls, evidence: Evidence, settings: DistillSettings, options: Any) -> Weights:
        return adaptive_weights(evidence, settings.alpha, settings.domain_share, settings.log_base)
