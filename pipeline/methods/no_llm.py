"""Ablation 4: the past students alone teach, with all of 1 − α."""

from typing import Any

from logitbank.pipeline.methods.lmt_plus_plus import LmtPlusPlus
from logitbank.pipeline.settings import DistillSettings
from logitbank.pipeline.weights import Evidence, Weights


class NoLlm(LmtPlusPlus):
    name = "no-llm"
    keeps = "every past student"
    uses_vlm = False

    @classmethod
    def weights(cls, evidence: Evidence, settings: DistillSettings, options: Any) -> Weights:
        return Weights.shared(settings.alpha, past_share=1.0)
