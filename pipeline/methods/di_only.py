"""Ablation 2: data imbalance alone sets the weights (θ_DS = 0)."""

from logitbank.pipeline.methods.lmt_plus_plus import LmtPlusPlus
from logitbank.pipeline.settings import DistillSettings


class ImbalanceOnly(LmtPlusPlus):
    name = "di-only"

    @classmethod
    def distillation(cls, settings: DistillSettings) -> DistillSettings:
        return settings.model_copy(update={"domain_share": 0.0})
