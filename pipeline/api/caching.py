"""Caching a teacher."""

from collections.abc import Sequence
from pathlib import Path

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.store import Store
from logitbank.pipeline import defaults
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.runtime.process import borrowed_process
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.publishing import cache_scores
from logitbank.pipeline.teachers.vlm import VlmSpec


@borrowed_process()
def cache_llm(
    rows: Sequence[Row],
    answers: Sequence[str],
    model: str | Path,
    out: str | Path,
    *,
    prompt: str = defaults.PROMPT,
    precision: str = "float32",
    bank: str | Path | None = None,
    workers: int = 1,
    scheduler: str | None = None,
) -> Store:
    """Score rows × answers with a VLM into the store `out`. Only cells new to the bank cost."""
    if not rows or not answers or len(set(answers)) < len(answers):
        raise LogitbankError("Give at least one row and one answer, and no answer twice.")
    opened = Bank(bank)
    spec = VlmSpec.find(str(model), prompt, precision, opened)
    with Workers(workers, scheduler) as pool:
        cache_scores(spec, rows, answers, Path(out), opened, pool)
    return Store(out)
