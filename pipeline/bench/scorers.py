"""The fast scorers against their baselines. Needs only torch and transformers."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from statistics import median

import numpy as np

from logitbank.cache.errors import LogitbankError
from logitbank.cache.values import Values
from logitbank.pipeline.bench.baselines import LavisScorer
from logitbank.pipeline.bench.models import in_bfloat16_and_mixed, loaded_instructblip
from logitbank.pipeline.bench.timing import Figure, interleaved, ratios
from logitbank.pipeline.bench.workload import Workload
from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.defaults import PAPER_ANSWERS
from logitbank.pipeline.runtime.device import seconds
from logitbank.pipeline.runtime.kernels import require_quick
from logitbank.pipeline.teachers.base import Teacher
from logitbank.pipeline.teachers.row_scorers import CopiedCacheScorer, PlainScorer
from logitbank.pipeline.teachers.trie_scorers import InstructBlipScorer
from logitbank.pipeline.teachers.vlm import VlmSpec

# The most that two scorers' V may differ, in nats: in float32, and if they round to bfloat16.
TOLERANCE, ROUGH_TOLERANCE = 2e-3, 2.0


def instructblip(work: Workload) -> Iterator[Figure]:
    vlm = loaded_instructblip(work.size, work.offline)
    fast, few, many = InstructBlipScorer(vlm), PAPER_ANSWERS, work.answers
    frames = work.scale * (1 if work.size == "true" else 3)
    six, one = work.rows(frames, 6), work.rows(4 * frames, 1)
    baseline_rows = work.scale * (2 if work.size == "true" else 4)
    name = f"InstructBLIP ({work.size})"
    sizes = [(n * work.scale, 22 * n * work.scale) for n in (1, 2, 4)]
    for rows, answers, asked in ((six, few, 6), (six, many, 6), (one, few, 1)):
        baselines = {f"{n} rows and {p} pairs": LavisScorer(vlm, n, p) for n, p in sizes}
        title = f"{name} against the LAVIS way, {len(answers)} answers, {asked} a frame"
        yield race(title, fast, baselines, rows, answers, work.rounds, baseline_rows)
    title, plain = f"{name} against the plain scorer, 22 answers", {"": PlainScorer(vlm)}
    yield race(title, fast, plain, six, few, work.rounds, 1)


def instructblip_mixed(work: Workload) -> Iterator[Figure]:
    """Our `mixed` against the LAVIS way in bfloat16, as LAVIS runs it on a GPU."""
    require_quick("mixed")
    theirs, ours = in_bfloat16_and_mixed(work.size, work.offline)
    rows = work.rows(work.scale * (1 if work.size == "true" else 3), 6)
    sizes = [(n * work.scale, len(work.answers) * n * work.scale) for n in (1, 2, 3)]
    baselines = {f"{n} rows and {p} pairs": LavisScorer(theirs, n, p) for n, p in sizes}
    title = (
        f"InstructBLIP ({work.size}) in mixed against the LAVIS way in bfloat16, "
        f"{len(work.answers)} answers, 6 a frame"
    )
    fast, few = InstructBlipScorer(ours), 3 * work.scale
    yield race(title, fast, baselines, rows, work.answers, work.rounds, few, ROUGH_TOLERANCE)


def decoder(work: Workload) -> Iterator[Figure]:
    spec = VlmSpec.find(work.decoder)
    if spec.scorer != "decoder":
        raise LogitbankError(f"{spec.name} is not a decoder-only model with a fast scorer.")
    fast, rows, answers = spec.load(), work.rows(4 * work.scale, 4), work.answers
    vlm = spec.loaded(for_tries=False)
    baselines = {f"{n} answers": CopiedCacheScorer(vlm, n) for n in (13, 26, len(answers))}
    title = f"{spec.name} against a copied prompt cache, {len(answers)} answers, 4 a frame"
    yield race(title, fast, baselines, rows, answers, work.rounds, 2 * work.scale)
    title, plain = f"{spec.name} against the plain scorer, 4 answers", {"": PlainScorer(vlm)}
    yield race(title, fast, plain, rows, answers[:4], work.rounds, 1)
    title = f"{spec.name} by the general decoder path against the plain scorer, 22 answers"
    general, some = CopiedCacheScorer(vlm), rows[: 2 * work.scale]
    yield race(title, general, plain, some, PAPER_ANSWERS, work.rounds, 1)


def race(
    title: str,
    fast: Teacher,
    baselines: Mapping[str, Teacher],
    rows: Sequence[Row],
    answers: Sequence[str],
    rounds: int,
    baseline_rows: int,
    tolerance: float = TOLERANCE,
) -> Figure:
    """Time `fast` against the quickest baseline, which shares no work and so needs few rows."""
    few_rows, found = rows[:baseline_rows], list[Values]()

    def by(baseline: Teacher) -> None:
        found.append(baseline.score(few_rows, answers))

    expected, best = fast.score(rows, answers), next(iter(baselines))
    if len(baselines) > 1:
        best = min(baselines, key=lambda name: seconds(partial(by, baselines[name])))
    ours, theirs = interleaved(
        rounds, partial(fast.score, rows, answers), partial(by, baselines[best])
    )
    difference = max(np.abs(scores - expected[: len(scores)]).max() for scores in found)
    ours, theirs = [t / len(rows) for t in ours], [t / len(few_rows) for t in theirs]
    note = f"{median(ours):.3g} s a row against {median(theirs):.3g}"
    if best:
        note += f" ({best} a pass)"
    return Figure(
        title, ratios(theirs, ours), "×", f"{note}; {agreement(title, difference, tolerance)}"
    )


def agreement(title: str, difference: float, tolerance: float = TOLERANCE) -> str:
    """How far two scorers' scores differ, in words. It raises if that is more than rounding."""
    if not difference <= tolerance:
        raise LogitbankError(f"{title}: the scores differ by {difference} nats.")
    return f"within {difference:.0e} nats"
