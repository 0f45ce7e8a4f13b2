"""LMT, the conference version of LMT++: the newest past student and the VLM."""

from collections.abc import Sequence

from logitbank.pipeline.methods.lmt_plus_plus import LmtPlusPlus


class Lmt(LmtPlusPlus):
    name = "lmt"
    keeps = "the last student; answer counts"

    @classmethod
    def past_steps(cls, step: int) -> Sequence[int]:
        return range(1, step)[-1:]
