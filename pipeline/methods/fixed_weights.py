"""Ablation 3: the same weights at every step."""

from logitbank.pipeline.methods.lmt_plus_plus import LmtOptions, LmtPlusPlus
from logitbank.pipeline.settings import DistillSettings, Share
from logitbank.pipeline.weights import Evidence, Weights


class FixedOptions(LmtOptions):
    # The past students' share of 1 − α. At α = 0.8 it gives the authors' β = 0.123 and χ = 0.077.
    past_share: Share = 0.615


class FixedWeights(LmtPlusPlus):
    name = "fixed-weights"
    keeps = "every past student"
    Options = FixedOptions

    @classmethod
    def weights(
        cls, evidence: Evidence, settings: DistillSettings, options: FixedOptions
    ) -> Weights:
        return Weights.shared(settings.alpha, options.past_share)
