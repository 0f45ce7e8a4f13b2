"""The adaptive weights of LMT++, equations 6 to 18."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Evidence:
    """What the weights are made from. An accuracy is None where the method has no such teacher."""

    acc_past: float | None
    acc_llm: float | None
    imbalance: float


@dataclass(frozen=True)
class Weights:
    """The loss's weights: of the true answers, of all past students together, and of the VLM."""

    alpha: float = 1.0
    beta: float = 0.0
    chi: float = 0.0

    @classmethod
    def shared(cls, alpha: float, past_share: float) -> "Weights":
        """1 − α, divided between the past students and the VLM."""
        return cls(alpha, (1 - alpha) * past_share, (1 - alpha) * (1 - past_share))


def imbalance_ratio(counts: Mapping[str, int]) -> float:
    """Equation 13, over the answers of all training rows so far."""
    return max(counts.values()) / min(counts.values())


def shares_by_accuracy(accuracies: Sequence[float]) -> list[float]:
    """The paper's rule for dividing a weight between teachers. If none is right, all are equal."""
    total = sum(accuracies)
    return [accuracy / total if total else 1 / len(accuracies) for accuracy in accuracies]


def adaptive_weights(
    evidence: Evidence, alpha: float, domain_share: float, log_base: float
) -> Weights:
    """Equations 16 and 17. θ_DS is `domain_share` of 1 − α, and θ_DI is the rest."""
    past, llm = evidence.acc_past or 0.0, evidence.acc_llm or 0.0
    for_domain = shares_by_accuracy([past, llm])[0]
    for_imbalance = 1 / (1 + math.log(evidence.imbalance, log_base))
    past_share = domain_share * for_domain + (1 - domain_share) * for_imbalance
    return Weights.shared(alpha, past_share)
