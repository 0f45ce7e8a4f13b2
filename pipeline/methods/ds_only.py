"""Ablation 1: domain shift alone sets the weights (θ_DI = 0)."""

from logitbank.pipeline.methods.lmt_plus_plus import LmtPlusPlus
from logitbank.pipeline.settings import DistillSettings


class DomainShiftOnly(LmtPlusPlus):
    name = "ds-only"

    @classmethod
    def distillation(cls, settings: DistillSettings) -> DistillSettings:
        return settings.model_copy(update={"domain_share": 1.0})
