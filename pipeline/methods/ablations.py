"""The ablations of LMT++: the paper's four, and a control with flat logits in the VLM's place."""

from typing import Any

import numpy as np

from logitbank.cache.values import Values
from logitbank.pipeline.methods.lmt_plus_plus import LmtOptions, LmtPlusPlus
from logitbank.pipeline.settings import DistillSettings, Share
from logitbank.pipeline.training.method import row_wise
from logitbank.pipeline.weights import Evidence, Weights


class DomainShiftOnly(LmtPlusPlus):
    """Ablation 1: domain shift alone sets the weights (θ_DI = 0)."""

    name = "ds-only"

    @classmethod
    def distillation(cls, settings: DistillSettings) -> DistillSettings:
        return settings.model_copy(update={"domain_share": 1.0})


class ImbalanceOnly(LmtPlusPlus):
    """Ablation 2: data imbalance alone sets the weights (θ_DS = 0)."""

    name = "di-only"

    @classmethod
    def distillation(cls, settings: DistillSettings) -> DistillSettings:
        return settings.model_copy(update={"domain_share": 0.0})


class FixedOptions(LmtOptions):
    # The past students' share of 1 − α. At α = 0.8 it gives the authors' β = 0.123 and χ = 0.077.
    past_share: Share = 0.615


class FixedWeights(LmtPlusPlus):
    """Ablation 3: the same weights at every step."""

    name = "fixed-weights"
    keeps = "every past student"
    Options = FixedOptions

    @classmethod
    def weights(
        cls, evidence: Evidence, settings: DistillSettings, options: FixedOptions
    ) -> Weights:
        return Weights.shared(settings.alpha, options.past_share)


class NoLlm(LmtPlusPlus):
    """Ablation 4: the past students alone teach, with all of 1 − α."""

    name = "no-llm"
    keeps = "every past student"
    uses_vlm = False
    # With candidates of its own it is searched, though a control is otherwise left as its method.
    candidates = (
        {"rate_factor": 0.1, "distill": {"alpha": 0.8, "all_answers": False}},
        {"rate_factor": 0.1, "distill": {"alpha": 0.95, "all_answers": False}},
        {"rate_factor": 1.0, "distill": {"alpha": 0.5, "all_answers": True}},
        {"rate_factor": 0.1, "distill": {"alpha": 0.8, "all_answers": True}},
    )

    @classmethod
    def weights(cls, evidence: Evidence, settings: DistillSettings, options: Any) -> Weights:
        return Weights.shared(settings.alpha, past_share=1.0)


class UniformLlm(LmtPlusPlus):
    """A control with flat VLM logits. If it matches LMT++, the VLM only smoothed the labels."""

    name = "uniform-llm"
    takes_flat_vlm = True

    @classmethod
    @row_wise
    def vlm_logits(cls, logits: Values) -> Values:
        return np.zeros_like(logits)
