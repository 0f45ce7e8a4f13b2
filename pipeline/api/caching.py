"""Making a teacher's store: by scoring, or from logits that were computed elsewhere."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from logitbank.cache.bank import Bank
from logitbank.cache.errors import LogitbankError
from logitbank.cache.files import scratch_in
from logitbank.cache.store import Store
from logitbank.pipeline import defaults
from logitbank.pipeline.api.rows import require_rows
from logitbank.pipeline.data.rows import Row, answer_name
from logitbank.pipeline.runtime.process import borrowed_process
from logitbank.pipeline.runtime.workers import Workers
from logitbank.pipeline.scoring.tables import write_logits
from logitbank.pipeline.settings import checked
from logitbank.pipeline.step.teachers import DirectChoice, cache_pass, direct_pass
from logitbank.pipeline.teachers.base import TeacherSpec
from logitbank.pipeline.teachers.own import Function


@borrowed_process()
def cache_llm(
    rows: Sequence[Row],
    answers: Sequence[str],
    model: str | Path | Store | Function,
    out: str | Path,
    *,
    prompt: str | None = None,
    precision: str = "float32",
    image_tokens: int | None = None,
    fitted: bool | Mapping[str, Any] = False,
    top: int | None = None,
    candidates: str = "all",
    bank: str | Path | None = None,
    workers: int = 1,
    scheduler: str | None = None,
) -> Store:
    """Score rows × answers with any teacher into the store `out`. Only new cells cost."""
    require_rows(rows)
    answers = list(map(str, answers))
    if not answers or len(set(answers)) < len(answers):
        raise LogitbankError("Give at least one answer, and no answer twice.")
    given = {
        "model": model,
        "prompt": prompt,
        "precision": precision,
        "image_tokens": image_tokens,
        "fitted": fitted,
        "top": top,
        "candidates": candidates,
    }
    choice, opened = checked(DirectChoice, given, source="the call"), Bank(bank)
    wanted = direct_pass(choice, rows, answers, rows, opened)
    with Workers(workers, scheduler) as pool, _for_workers(wanted.spec, pool, opened) as spec:
        cache_pass(replace(wanted, spec=spec), Path(out), opened, pool)
    return Store(out)


def import_scores(
    rows: Sequence[Row],
    answers: Sequence[str],
    logits: ArrayLike,
    out: str | Path,
    *,
    values: defaults.ScoreKind | None = None,
) -> Store:
    """Make the store `out` from logits, as rows × answers, that were computed elsewhere.

    `values` says whether they are "logits" or "probabilities", where they could be either.
    """
    require_rows(rows)
    answers = list(map(str, answers))
    if hasattr(logits, "columns"):
        logits = _by_name(logits, answers)
    elif hasattr(logits, "detach"):
        logits = logits.detach().float().cpu()
    write_logits(rows, answers, logits, Path(out), name=Path(out).stem, kind=values)
    return Store(out)


def _by_name(frame: Any, answers: Sequence[str]) -> ArrayLike:
    """A DataFrame's columns in the order of `answers`, unless they are only numbered."""
    columns = [answer_name(str(column)) for column in frame.columns]
    if not (lacking := [answer for answer in answers if answer_name(answer) not in columns]):
        return frame.iloc[:, [columns.index(answer_name(answer)) for answer in answers]]
    if list(frame.columns) != list(range(len(columns))):
        raise LogitbankError(
            f"The logits have no column named {lacking[0]!r}. Name a column as each answer, or "
            "give an array in the answers' order."
        )
    return frame


@contextmanager
def _for_workers(spec: TeacherSpec, workers: Workers, bank: Bank) -> Iterator[TeacherSpec]:
    """The teacher as workers get it: an object goes once, in a file, and not with every job."""
    if workers.in_process or not bank.writable:
        yield spec
    else:
        with scratch_in(bank.root, "teacher") as folder:
            yield spec.saved_in(folder)
