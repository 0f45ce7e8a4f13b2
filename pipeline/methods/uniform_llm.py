"""A control: LMT++, with its weights as they are, and flat logits in the VLM's place.

Where it does as well as LMT++, the VLM has only smoothed the labels.
"""

import numpy as np

from logitbank.cache.values import Values
from logitbank.pipeline.methods.lmt_plus_plus import LmtPlusPlus


class UniformLlm(LmtPlusPlus):
    name = "uniform-llm"
    takes_flat_vlm = True

    @classmethod
    def vlm_logits(cls, logits: Values) -> Values:
        return np.zeros_like(logits)
